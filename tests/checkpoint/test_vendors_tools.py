"""The vendors' own tools write the shrunken models, and agree with our test writer and reader."""

import json

import pytest
import torch

from lowroll import Engine
from lowroll.conversion.check import check

import folders
import peers
import vendors
from outside import PEER_PROGRAMS, run_beside
from vendors import encodings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Each release's algorithm, and what is truly wrong with ModelOpt's export of it from transformers.
EXPORTS = {
    "nvidia--Qwen3-235B-A22B-NVFP4": ("NVFP4", set()),
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8": ("FP8", set()),
    # The prediction layer's projections are listed by name, which SGLang misreads.
    "nvidia--DeepSeek-V3.1-NVFP4": ("NVFP4", {"ignore-list"}),
    # transformers loads the router and its bias in BF16.
    "nvidia--MiniMax-M2.5-NVFP4": ("NVFP4", {"rounded-bias", "changed-weight"}),
}


@pytest.fixture(scope="module")
def exported(shared, tmp_path_factory):
    files = {name: vendors.write(shared, name, tmp_path_factory.mktemp("mo")) for name in EXPORTS}
    tasks = [(str(f.twin), f"{f.twin}-export", EXPORTS[name][0]) for name, f in files.items()]
    run_beside(peers.READERS, PEER_PROGRAMS / "modelopt_export.py", json.dumps(tasks))
    return files


@pytest.mark.long
@pytest.mark.parametrize("name", EXPORTS)
def test_modelopts_export_has_our_layout_and_is_read_rightly(exported, name):
    algorithm, faults = EXPORTS[name]
    files = exported[name]
    folder = files.twin.with_name("twin-export")
    theirs = folders.tensors(folder)
    # The default recipe quantizes more than the release does, so it has further tensors.
    assert files.stored.keys() <= theirs.keys()
    for key, ours in files.stored.items():
        if ours.itemsize == 1 or "_scale" in key:
            assert (theirs[key].dtype, theirs[key].shape) == (ours.dtype, ours.shape), key

    report = check(folder, against=files.twin)
    assert {finding.kind for finding in report.findings} == faults
    assert max(report.errors.values()) < (0.03 if algorithm == "FP8" else 0.11)
    engine = Engine(folder, kv_format="fp8")
    stored = [tensor.item() for key, tensor in theirs.items() if key.endswith(".k_scale")]
    assert [keys for keys, _ in engine._core.weights.scales.kv.values()] == stored


@pytest.mark.long
def test_compressed_tensors_packs_int4_as_our_writer_does(tmp_path):
    stored, right = encodings.kimi_int4(torch.randn(8, 64), None)
    codes = (right.view(8, 2, 32) / stored[".weight_scale"][..., None]).round().view(8, 64)
    torch.save(codes.to(torch.int8), tmp_path / "codes.pt")
    program = (
        "import sys, torch; from compressed_tensors.compressors import pack_to_int32;"
        "print(pack_to_int32(torch.load(sys.argv[1]), 4).tolist())"
    )
    packed = run_beside(peers.READERS, "-c", program, tmp_path / "codes.pt")
    assert json.loads(packed) == stored[".weight_packed"].tolist()
