"""Full-size plans of published configurations, against their publishers' exclusion lists.

Each list is matched as vLLM and as SGLang match it. docs/plans.md explains the differences.
"""

import json
import re
from fnmatch import filter as glob_filter
from pathlib import Path

import pytest

from lowroll.compat.ignore_lists import Mistake, misreadings
from lowroll.planning import Precision, Role, make_plan, meta_model, read_config

pytestmark = pytest.mark.exhaustive

# Each kind of difference: whether lowroll quantizes the modules, and their names.
DIFFERENCES = {
    "Indexer's keys and queries": (False, r"\.indexer\.(wk|wq_b)$"),
    "LM head": (False, r"^lm_head$"),
    "Attention": (True, r"\.self_attn\.\w+$|\.mixer\.(qkv|o)_proj$"),
    "Mamba and linear attention": (True, r"\.mixer\.(in|out)_proj$|\.linear_attn\.(?!in_proj_ba)"),
    "Linear attention's gates": (True, r"\.in_proj_ba$"),
    "Shared experts and dense layers": (True, r"\.mlp\.(shared_experts?\.)?(gate_up|down)_proj$"),
}
INDEXER, HEAD, ATTENTION, RECURRENT, GATES, SHARED = DIFFERENCES
# The kinds of difference of each release; None if it is not quantized.
RELEASES = {
    "MiniMaxAI--MiniMax-M2.5": set(),
    "Qwen--Qwen3-235B-A22B": None,
    "Qwen--Qwen3-30B-A3B": None,
    "Qwen--Qwen3-30B-A3B-FP8": set(),
    "Qwen--Qwen3.5-35B-A3B": None,
    "deepseek-ai--DeepSeek-R1": set(),
    "deepseek-ai--DeepSeek-V3.2": {INDEXER},
    "deepseek-ai--DeepSeek-V4-Flash": {INDEXER},
    "moonshotai--Kimi-K2-Instruct": set(),
    "moonshotai--Kimi-K2.5": {ATTENTION, SHARED},
    "nvidia--DeepSeek-V3.1-NVFP4": {ATTENTION},
    "nvidia--GLM-5-NVFP4": {ATTENTION},
    "nvidia--Kimi-K2.5-NVFP4": {ATTENTION},
    "nvidia--MiniMax-M2.5-NVFP4": {ATTENTION},
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": None,
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4": {ATTENTION, RECURRENT},
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8": {HEAD},
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4": {HEAD},
    "nvidia--Qwen3-235B-A22B-NVFP4": set(),
    "nvidia--Qwen3.5-397B-A17B-NVFP4": {ATTENTION, RECURRENT, GATES, SHARED},
    "nvidia--Qwen3.6-35B-A3B-NVFP4": {HEAD, GATES},
    "openai--gpt-oss-120b": {ATTENTION},
    "openai--gpt-oss-20b": {ATTENTION},
    "stepfun-ai--Step-3.7-Flash": None,
    "stepfun-ai--Step-3.7-Flash-FP8": set(),
    "zai-org--GLM-5-FP8": {INDEXER},
}
_LISTS = ("modules_to_not_convert", "ignore", "exclude_modules")


def declarations(folder):
    """Yield the dialect and the contents of each quantization config that a release has."""
    config = json.loads((folder / "config.json").read_text())
    for section in (config, config.get("text_config", {})):
        if declared := section.get("quantization_config"):
            yield declared["quant_method"], declared
    if (path := folder / "hf_quant_config.json").exists():
        yield "modelopt", json.loads(path.read_text())


def kind_of(misreading):
    """Name the kind of a difference. One that no kind explains stands for itself."""
    is_quantized = misreading.mistake in (Mistake.EXEMPTS, Mistake.UNTARGETED)
    if is_quantized or misreading.mistake is Mistake.MISSES:
        for kind, (quantized, pattern) in DIFFERENCES.items():
            if quantized == is_quantized and re.search(pattern, misreading.module):
                return kind
    return misreading


def unmatched_patterns(declared, plan):
    """Yield the entries of a list that name nothing on disk, whole or by its last component."""
    names = set()
    for name in (entry.pieces[0].name for entry in plan.entries):
        while name:
            names.add(name)
            name = name.rpartition(".")[0]
    names |= {name.rpartition(".")[2] for name in names}
    section = declared.get("quantization", declared)
    for pattern in (pattern for key in _LISTS for pattern in section.get(key, ())):
        if pattern.startswith("re:"):
            is_matched = any(re.match(pattern[3:], name) for name in names)
        else:
            is_matched = pattern in names or glob_filter(names, pattern)
        if not is_matched:
            yield pattern


@pytest.mark.parametrize("release", RELEASES)
def test_a_plan_differs_from_the_publishers_list_only_as_explained(shared, release):
    folder = shared / "configs" / release
    hf_model = meta_model(read_config(folder))
    plan = make_plan(hf_model, Precision("fp8_block"))
    quantized = {entry.role for entry in plan.entries if entry.scheme}
    assert quantized == {Role.LINEAR, Role.EXPERTS}
    assert any(entry.role is Role.ROUTER for entry in plan.entries)

    found = list(declarations(folder))
    assert bool(found) == (RELEASES[release] is not None)
    layers = hf_model.config.get_text_config().num_hidden_layers
    # Plans leave prediction layers out, and GLM-5's list names a module that no model has.
    is_absent = re.compile(rf"mtp|model\.layers\.{layers}\b|.*\.indexers_proj$").match
    for dialect, declared in found:
        for reader in ("vllm", "sglang"):
            kinds = set(map(kind_of, misreadings(reader, dialect, declared, hf_model, plan)))
            assert kinds == RELEASES[release], reader
        assert [each for each in unmatched_patterns(declared, plan) if not is_absent(each)] == []


def test_every_release_and_difference_is_accounted_for(shared):
    assert {path.name for path in (shared / "configs").iterdir() if path.is_dir()} == set(RELEASES)
    page = (Path(__file__).parents[2] / "docs/plans.md").read_text()
    assert [kind for kind in DIFFERENCES if f"| {kind} |" not in page] == []
