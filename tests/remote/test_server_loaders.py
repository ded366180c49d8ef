"""Tiny checkpoints of many families, and updates of them, in the real code of vLLM and SGLang."""

import json

import pytest
import served_types
import server_cases
import torch

from outside import PEER_PROGRAMS, run_beside
from peer_servers import SGLANG_VARIABLES
from peers import SGLANG, VLLM, VLLM_VARIABLES

pytestmark = pytest.mark.long

# On a CPU, vLLM has no sparse attention, and no ungated experts.
RUN_BY_VLLM = [
    name
    for name in server_cases.FAMILIES
    if name not in ("deepseek_v32", "deepseek_v4", "glm_moe_dsa", "nemotron_h")
]
# SGLang has no model of its own for the first two, and that of Gemma 4 does not import here.
LOADED_BY_SGLANG = [
    name for name in server_cases.FAMILIES if name not in ("dots1", "qwen3_5_text", "gemma4")
]
LOADED = {"vllm": served_types.TYPES, "sglang": LOADED_BY_SGLANG}


def prepare(model_types, root):
    """Write each checkpoint with an update. Return their folders, and the updates' tensors."""
    folders = {name: server_cases.convert(name, root) for name in model_types}
    return folders, {
        name: server_cases.write_buckets(folder, server_cases.policy(name, seed=1))
        for name, folder in folders.items()
    }


def check_objects(command, folder, server):
    """Say whether `check` finds that a server would not load a checkpoint as it is meant."""
    report = json.loads(command("check", folder, "--target", server, "--json").stdout)
    return any(
        each["kind"] in ("ignore-list", "shape", "unsupported") for each in report["findings"]
    )


def total_as_held(sent, server):
    """Add up the magnitudes of an update's values. SGLang holds wo_a dequantized."""
    tensors = dict(sent)
    for name in (name for name in sent if server == "sglang" and name.endswith("wo_a.weight")):
        scale = tensors.pop(name.replace(".weight", ".scale"))
        tensors[name] = (sent[name].float() * scale.kron(torch.ones(128, 128))).bfloat16()
    return sum(tensor.double().abs().sum().item() for tensor in tensors.values())


@pytest.fixture(scope="module")
def run_by_vllm(tmp_path_factory):
    folders, _ = prepare(RUN_BY_VLLM, tmp_path_factory.mktemp("vllm"))
    program = PEER_PROGRAMS / "vllm_families.py"
    run_beside(VLLM, program, json.dumps(server_cases.IDS), *folders.values(), **VLLM_VARIABLES)
    return folders


@pytest.mark.parametrize("model_type", RUN_BY_VLLM)
def test_vllm_agrees_with_transformers_on_a_checkpoint_and_after_an_update(
    run_by_vllm, model_type, command, tmp_path, record_property
):
    folder = run_by_vllm[model_type]
    assert not check_objects(command, folder, "vllm")
    result = server_cases.result_for(folder)
    before = server_cases.decoded_logprobs(model_type, folder, seed=0)
    updated = server_cases.convert(model_type, tmp_path, seed=1)
    after = server_cases.decoded_logprobs(model_type, updated, seed=1)
    gaps = [
        (torch.tensor(result[when]) - expected).abs().median().item()
        for when, expected in (("before", before), ("after", after))
    ]
    record_property("gaps", gaps)
    # Its activations are BF16 and FP8. One wrong kind of layer has given 0.25 or more.
    assert max(gaps) < 0.2 < (after - before).abs().median() / 2


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    found = {}
    for server, peer, variables in (
        ("vllm", VLLM, VLLM_VARIABLES),
        ("sglang", SGLANG, SGLANG_VARIABLES | {"SGLANG_OPT_FP8_WO_A_GEMM": "0"}),  # as `plan` says
    ):
        folders, _ = found[server] = prepare(LOADED[server], tmp_path_factory.mktemp(server))
        run_beside(peer, PEER_PROGRAMS / "load_buckets.py", server, *folders.values(), **variables)
    return found


@pytest.mark.parametrize(
    ("server", "model_type"), [(server, name) for server in LOADED for name in LOADED[server]]
)
def test_an_update_fills_a_servers_model_unless_check_objects(loaded, server, model_type, command):
    folders, sent = loaded[server]
    result = server_cases.result_for(folders[model_type])
    passes = not check_objects(command, folders[model_type], server)
    # SGLang cannot be told to keep any of Hunyuan's layers, so their scales never come.
    assert passes == (result["unwritten"] == []) == (model_type != "hunyuan_v1_moe")
    if model_type in served_types.TYPES:  # Of the others, some are tied or transformed.
        assert result["total"] == pytest.approx(total_as_held(sent[model_type], server), abs=1e-3)
