"""vLLM's own loaders fill every parameter from each shrunken release, and from its conversions."""

import json
import re

import pytest

import folders
import vendors
from outside import PEER_PROGRAMS, run_beside
from peers import VLLM, VLLM_VARIABLES

pytestmark = pytest.mark.long

WITH_DRAFT = ("DeepSeek-R1", "DeepSeek-V3", "GLM-5", "Super", "Qwen3.5", "Qwen3.6", "Step")
CONVERTED = ("DeepSeek-R1", "V4-Flash", "GLM-5-FP8", "K2-Instruct", "moonshotai--Kimi-K2.5")
CONVERTED += ("Super-120B-A12B-FP8", "Qwen3.5-35B", "Step-3.7-Flash-FP8")
CASES = [(name, None) for name in vendors.RELEASES]
CASES += [("deepseek-ai--DeepSeek-R1", "fp8_channel")]
CASES += [
    (name, "int4") for name in vendors.RELEASES if re.search("tai--Kimi-K2.5|Flash-FP8", name)
]
CASES += [
    (name, format)
    for name in vendors.RELEASES
    for format in ("fp8_block", "nvfp4")
    if any(part in name for part in CONVERTED)
]
CASES.remove(("deepseek-ai--DeepSeek-V4-Flash", "nvfp4"))  # Its loader expects FP8 attention.
# These have defaults, or are shared with the main model.
OPTIONAL = re.compile(
    r"attn\.[qkv]_(scale|zero_point)$|\.prob_scale$|layers\.\d+\.shared_head\.head\.weight$"
)


def as_vllm_takes_it(folder, out):
    """Make up for the remote code that the publishers' configurations come with."""
    configs = {path.name: json.loads(path.read_text()) for path in folder.glob("*config.json")}
    config, tensors = configs["config.json"], folders.tensors(folder)
    if config["model_type"] == "kimi_k25":
        tower = config["vision_config"]
        tower |= {k.removeprefix("vt_").removeprefix("init_"): v for k, v in tower.items()}
        config["projection_hidden_size"] = tower["mm_hidden_size"]
    if config["model_type"] == "step3p7":  # vLLM cannot read transformers' class for it.
        declared = {key: config[key] for key in config if key == "quantization_config"}
        configs["config.json"] = config["text_config"] | declared
        tensors = {k: v for k, v in tensors.items() if not k.startswith(("vision_model", "vit_"))}
    return vendors.save(out, configs, tensors)


@pytest.fixture(scope="module")
def results(shared, tmp_path_factory):
    loaded = {}
    tasks = {}
    for name, format in CASES:
        root = tmp_path_factory.mktemp("vllm")
        keep = ["in_proj_[ab]"] if "Qwen3.5" in name else None  # as `plan --target vllm` says
        folder = vendors.write(shared, name, root).folder
        folder = folders.convert(folder, root / "out", format, keep=keep) if format else folder
        loaded[name, format] = as_vllm_takes_it(folder, root / "served")
        # We do not know how Step's own ignore list names its prediction layers.
        # From compressed-tensors, vLLM cannot load them at all.
        is_known = format not in (None, "int4") or not name.endswith("Flash-FP8")
        tasks[str(root / "served")] = is_known and any(part in name for part in WITH_DRAFT)
    run_beside(VLLM, PEER_PROGRAMS / "vllm_load.py", json.dumps(tasks), **VLLM_VARIABLES)
    return {
        case: json.loads(path.with_suffix(".json").read_text()) for case, path in loaded.items()
    }


@pytest.mark.parametrize(("name", "format"), CASES)
def test_vllm_fills_every_parameter(results, name, format):
    result = results[name, format]
    assert "error" not in result, result["error"]
    unfilled = [parameter for parameter in result["unfilled"] if not OPTIONAL.search(parameter)]
    # vLLM makes input scales for NVFP4 with BF16 inputs too, and never uses them.
    assert not [p for p in unfilled if not (format == "nvfp4" and p.endswith("input_scale"))]
