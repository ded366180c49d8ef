"""Other projects read what lowroll writes, and lowroll reads what they write. Weights are compared.

`python tests/support/peers.py` installs the projects.
"""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, Mxfp4Config

import lowroll
from lowroll import Engine
from lowroll.checkpoint import Checkpoint
from lowroll.conversion.check import check
from lowroll.formats import scheme_for
from lowroll.weights import shards_of
from lowroll.weights.shards import split_parts

import folders
import moe_types
import peers
import simulation
import tiny
from outside import PEER_PROGRAMS, run_beside

WHOLE_BLOCKS = {"hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 4}
QWEN = {**WHOLE_BLOCKS, "moe_intermediate_size": 128, "head_dim": 64, "num_experts": 3}
BF16_STEP = 2**-7
COMPANIONS = ("_scale", "_point", "_shape")


def run_peer(requirements, program, *arguments):
    run_beside(requirements, PEER_PROGRAMS / program, *arguments)


def assert_same_weights(folder, theirs, tolerance=BF16_STEP):
    """Compare with a peer's weights, named as on disk or in memory. Most round them to BF16."""
    ours = folders.matrices(folder)
    plan = lowroll.plan(folder, "bf16")
    stored = Checkpoint(folder).stored_plan(plan)
    whole = {name: t for name, t in folders.tensors(folder).items() if name in stored.kept}
    whole |= {name: t for name, t in theirs.items() if not name.endswith(COMPANIONS)}
    for shard in shards_of(plan, whole.items()):  # which refuses an incomplete set
        if shard.entry.is_matrix:
            matrix = ours[shard.entry.name]
            stack = matrix if matrix.ndim == 3 else matrix[None]
            parts = split_parts(shard.entry, stack.mT if shard.entry.transposed else stack)
            expected = parts[shard.part][
                shard.first_expert : shard.first_expert + len(shard.values)
            ]
            torch.testing.assert_close(shard.values.float(), expected, rtol=tolerance, atol=0)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    changes = {"qwen3_moe": QWEN, "granitemoe": WHOLE_BLOCKS, "llama": WHOLE_BLOCKS}
    return {
        name: tiny.save(tiny.model(name, **each), tmp_path_factory.mktemp(name))
        for name, each in changes.items()
    }


def load(folder, **options):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    return model.state_dict(), info


@pytest.mark.parametrize("format", ["fp8_block", "fp8_block_ue8m0", "mxfp8"])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama"])
def test_transformers_reads_the_fp8_dialect(sources, tmp_path, model_type, format):
    result = lowroll.convert(sources[model_type], tmp_path / "out", format, dialect="fp8")
    weights, info = load(result.path)
    assert not result.caveats
    assert not any(info.values())
    assert_same_weights(result.path, weights)


def test_transformers_reads_gpt_oss_in_mxfp4(tmp_path):
    model = moe_types.model("gpt_oss", hidden_size=64, intermediate_size=96).bfloat16()
    result = lowroll.convert(model, tmp_path / "out", "mxfp4")
    weights, info = load(result.path, quantization_config=Mxfp4Config(dequantize=True))
    assert (result.dialect, result.caveats) == ("mxfp4", [])
    assert not any(info.values())
    assert_same_weights(result.path, weights, tolerance=0)


@pytest.mark.parametrize(
    ("model_type", "changes", "format", "dialect"),
    [
        ("granitemoe", WHOLE_BLOCKS, "fp8_block", "fp8"),
        ("qwen3_moe", QWEN, "fp8_tensor", "fp8"),
        ("qwen3_moe", QWEN | {"moe_intermediate_size": 200}, "fp8_block", "fp8"),
        ("llama", WHOLE_BLOCKS, "fp8_channel", "modelopt"),
    ],
)
def test_where_transformers_loads_wrong_weights_there_is_a_warning(
    tmp_path, model_type, changes, format, dialect
):
    model = tiny.model(model_type, **changes).bfloat16()
    with pytest.warns(UserWarning, match="transformers"):
        folder = lowroll.convert(model, tmp_path / "out", format, dialect=dialect).path
    weights, _ = load(folder)
    assert max(folders.error(weights[k], v) for k, v in folders.matrices(folder).items()) > 0.02


# Each case is a reader of read.py, a model type, a dialect, a format and activations.
READ = [
    *(
        ("dequantizer", "qwen3_moe", *each)
        for each in folders.WRITABLE
        # It ignores the declared format, and takes all W8A8 for unpacked. transformers reads this.
        if "compressed" in each[0] and each[1:] != ("int8", "dynamic")
    ),
    ("dequantizer", "granitemoe", "compressed-tensors", "nvfp4", "none"),
    *(("modelopt", "qwen3_moe", *each) for each in folders.WRITABLE if each[0] == "modelopt"),
    *(
        ("transformers", model_type, "compressed-tensors", format, None)
        for model_type, formats in {
            "qwen3_moe": ["fp8_tensor", "fp8_channel", "mxfp4", "int8", "int4"],
            "llama": ["fp8_block", "nvfp4", "mxfp8", "int8_channel"],
        }.items()
        for format in formats
    ),
]


@pytest.fixture(scope="module")
def read_by_peers(sources, tmp_path_factory):
    written = {}
    for case in READ:
        _, model_type, dialect, format, activations = case
        out = tmp_path_factory.mktemp("written")
        options = {"dialect": dialect, "activations": activations}
        options["kv_format"] = "fp8" if activations == "static" else "bf16"
        written[case] = folders.convert(sources[model_type], out, format, **options)
    run_peer(peers.READERS, "read.py", *(f"{case[0]}={out}" for case, out in written.items()))
    return written


@pytest.mark.peer
@pytest.mark.parametrize("case", READ, ids=lambda case: "-".join(map(str, case)))
def test_a_peer_reads_what_lowroll_writes(read_by_peers, case):
    reader = case[0]
    folder = read_by_peers[case]
    tolerance = 2**-22 if reader == "modelopt" else BF16_STEP
    if reader == "dequantizer" and case[3].startswith("int"):
        tolerance = 0 if case[3] == "int8_channel" else BF16_STEP / 2  # in the scales' dtype
    assert_same_weights(folder, torch.load(folder / f"{reader}.pt"), tolerance)


FLOAT8 = {"num_bits": 8, "type": "float"}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
MIXED = {
    "attention": {
        "targets": ["re:.*self_attn.*_proj$"],
        "weights": FLOAT8 | {"strategy": "channel"},
    },
    "experts": {
        "targets": ["re:.*experts.*_proj$"],
        "weights": NVFP4 | {"scale_dtype": "torch.float8_e4m3fn"},
    },
}
INT4_32 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
STATIC = {"calibrate": True, "kv_cache_scheme": FLOAT8 | {"strategy": "tensor"}}
WRITTEN = {
    ("granitemoe", "fp8_block", "dynamic"): {"scheme": "FP8_BLOCK"},
    ("granitemoe", "nvfp4", "none"): {
        "scheme": "NVFP4A16",
        "ignore": ["lm_head", "re:model.layers.0"],
    },
    ("qwen3_moe", "fp8_channel", "dynamic"): {"scheme": "FP8_DYNAMIC"},
    ("qwen3_moe", "fp8_tensor", "static"): {"scheme": "FP8", **STATIC},
    ("qwen3_moe", "nvfp4", "static"): {"scheme": "NVFP4", "calibrate": True},
    ("qwen3_moe", "mxfp4", "none"): {"scheme": "MXFP4A16"},
    ("llama", "mxfp8", "dynamic"): {"scheme": "MXFP8"},
    ("qwen3_moe", "fp8_channel+nvfp4", "none"): {"config_groups": MIXED},
    ("qwen3_moe", "int8_channel", "dynamic"): {"scheme": "W8A8"},
    ("qwen3_moe", "int8", "none"): {"scheme": "W8A16", "dtype": "float16"},
    ("qwen3_moe", "int4", "none"): {"scheme": "W4A16"},
    ("llama", "int4", "int8"): {"scheme": "W4A8", "dtype": "float32"},
    ("granitemoe", "int4", "none"): {
        "config_groups": {"all": {"targets": ["Linear"], "weights": INT4_32}}
    },
}


@pytest.fixture(scope="module")
def compressed(sources, tmp_path_factory):
    outs = {case: tmp_path_factory.mktemp("compressed") for case in WRITTEN}
    tasks = [
        (str(sources[case[0]]), str(outs[case]), {"ignore": ["lm_head"], **recipe})
        for case, recipe in WRITTEN.items()
    ]
    run_peer(peers.LLM_COMPRESSOR, "compress.py", json.dumps(tasks))
    return outs


def assert_held_as_stored(engine, folder, source):
    """Check that llm-compressor's integers keep their scheme, and the code that we never make."""
    checkpoint = Checkpoint(folder)
    shard = next(shard for shard in checkpoint.shards(engine.plan) if shard.entry.scheme)
    scheme = shard.values.scheme
    assert scheme == shard.entry.scheme
    assert scheme.element.decode(shard.values.codes).min() == -scheme.element.largest - 1
    assert (scheme == scheme_for(scheme.name)) == (scheme.block[1] in (None, 32))
    assert not check(folder, against=source).findings


@pytest.mark.peer
@pytest.mark.parametrize("case", WRITTEN, ids="-".join)
def test_lowroll_reads_what_llm_compressor_writes(sources, compressed, case):
    model_type, format, activations = case
    folder = compressed[case]
    if "+" not in format:
        assert_same_weights(folder, torch.load(folder / "dequantizer.pt"))
    source = folders.matrices(sources[model_type])
    limit = 0.13 if "4" in format else 0.04
    assert max(folders.error(v, source[k]) for k, v in folders.matrices(folder).items()) < limit

    has_kv = "kv_cache_scheme" in WRITTEN[case]
    kv_format = "fp8" if has_kv else "bf16"
    engine = Engine(folder, kv_format=kv_format)
    assert engine.plan.format == format
    assert {e.activations for e in engine.plan.entries if e.scheme} == {activations}
    if format.startswith("int"):
        assert_held_as_stored(engine, folder, sources[model_type])
    assert len(Checkpoint(folder).scales(engine.plan).kv) == 3 * has_kv
    # A scale taken the wrong way round would leave far less of the model than our own codes do.
    calibration = [list(range(1, 33)), list(range(200, 232))] if activations == "static" else None
    options = {"activations": activations, "calibration": calibration, "kv_format": kv_format}
    own = Engine(sources[model_type], format.rpartition("+")[2], **options)
    policy = AutoModelForCausalLM.from_pretrained(sources[model_type], dtype=torch.float32)
    rollouts = (e.generate([[1, 2, 3]], n=32, max_tokens=8, ignore_eos=True) for e in (engine, own))
    theirs, ours = (simulation.gaps(policy, each).mean() for each in rollouts)
    assert theirs < 1.5 * ours
    if calibration:
        stored = Checkpoint(folder).scales(engine.plan).inputs
        first = "model.layers.0.self_attn.q_proj.weight"  # no quantized layer comes before it
        assert stored[first] == pytest.approx(own.calibration.scales.inputs[first], rel=0.02)
