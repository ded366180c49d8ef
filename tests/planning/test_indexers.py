"""Plans of models with sparse attention, whose indexers take a top-k of their own."""

from dataclasses import replace
from functools import cache

import pytest
import served_types
import torch
from torch import nn
from transformers import AutoConfig

from lowroll.planning import Precision, Role, make_plan, meta_model, plan_file
from lowroll.planning.plan_document import from_document, to_document
from lowroll.planning.plans import Caution

FP8 = Precision("fp8_block")
DSA = {
    Caution.INDEXER: {
        *("indexer.wq_b", "indexer.wk", "indexer.weights_proj"),
        *("indexer.k_norm", "indexer.k_norm.bias"),
    },
    Caution.FEEDS_INDEXER: {"q_a_proj"},
}
V4 = {
    Caution.INDEXER: {
        *("indexer.wq_b", "indexer.weights_proj"),
        *(f"indexer.compressor.{leaf}" for leaf in ("wkv", "wgate", "ape", "norm")),
    },
    Caution.FEEDS_INDEXER: {"wq_a"},
    Caution.NOT_SERVED_QUANTIZED: {"compressor.wkv", "compressor.wgate"},
}


@cache
def plan_of(model_type):
    return make_plan(meta_model(served_types.config(model_type)), FP8)


def cautions(plan):
    """Group the second layer's tensors on disk by caution, under their names within attention."""
    found = {}
    for entry in plan.entries:
        if entry.caution and ".1." in entry.name:
            name = entry.pieces[0].name.partition("attn.")[2].removesuffix(".weight")
            found.setdefault(entry.caution, set()).add(name)
    return found


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [("deepseek_v32", DSA), ("glm_moe_dsa", DSA), ("deepseek_v4", V4), ("kimi_k25", {})],
)
def test_an_indexer_is_kept_and_what_also_feeds_it_is_flagged(model_type, expected):
    plan = plan_of(model_type)
    assert cautions(plan) == expected
    for entry in plan.entries:
        if entry.role is Role.LINEAR:
            assert bool(entry.scheme) == (entry.caution in (None, Caution.FEEDS_INDEXER))
    assert cautions(from_document(to_document(plan))) == expected


def test_hyper_connections_and_the_table_of_experts_are_kept():
    entries = plan_of("deepseek_v4").entries
    kept = {(e.role, e.scheme) for e in entries if "hc" in e.name or "tid2eid" in e.name}
    assert kept == {(Role.OTHER, None), (Role.ROUTER_PART, None)}


class Misleading(nn.Module):
    """An indexer that scores with `mlp`. Its `wk` reaches no top-k."""

    def __init__(self, width):
        super().__init__()
        self.mlp = nn.Linear(width, 8, bias=False)
        self.wk = nn.Linear(width, 8, bias=False)

    def forward(self, hidden_states, *others, **unused):
        self.wk(hidden_states)
        keys = self.mlp(hidden_states)
        return (keys @ keys.mT).topk(2).indices


def plan_with_indexer(kind):
    hf_model = meta_model(served_types.config("deepseek_v32"))
    with torch.device("meta"):
        hf_model.model.layers[1].self_attn.indexer = kind(hf_model.config.hidden_size).bfloat16()
    return make_plan(hf_model, FP8)


def test_an_indexer_is_found_whatever_it_is_called():
    assert cautions(plan_with_indexer(Misleading)) == {Caution.INDEXER: {"indexer.mlp"}}


def test_attention_that_cannot_be_traced_is_flagged():
    class Opaque(Misleading):
        def forward(self, hidden_states, *others, **unused):
            raise NotImplementedError

    found = cautions(plan_with_indexer(Opaque))
    assert found.keys() == {Caution.UNTRACED}
    assert {"indexer.mlp", "q_a_proj"} <= found[Caution.UNTRACED]


def test_an_indexer_that_vllm_fuses_with_attention_is_flagged_instead():
    text = {"num_hidden_layers": 2, "sparse_attention_config": {"sparse_attention_freq": [0, 1]}}
    config = AutoConfig.for_model(
        "minimax_m3_vl", text_config=text, vision_config={"num_hidden_layers": 1}
    )
    plan = make_plan(meta_model(config), FP8)
    assert cautions(plan)[Caution.FUSED_INDEXER] == {"index_q_proj", "index_k_proj"}
    assert all(entry.scheme for entry in plan.entries if entry.caution is Caution.FUSED_INDEXER)


def test_a_plan_file_that_quantizes_an_indexer_applies_and_says_so(tmp_path):
    usual = plan_of("deepseek_v32")
    scheme = next(entry.scheme for entry in usual.entries if entry.scheme)
    entries = [
        replace(entry, scheme=scheme, activations="dynamic") if entry.role is Role.LINEAR else entry
        for entry in usual.entries
    ]
    hf_model = meta_model(served_types.config("deepseek_v32"))
    name = "model.layers.0.self_attn.indexer.wk.weight"
    plan_file.save(plan_file.with_entries(usual, entries), "old", tmp_path / "plan.json")
    plan = make_plan(hf_model, Precision(tmp_path / "plan.json"))
    assert plan.quantized[name] == f"{Caution.INDEXER.value}, by the plan"
    assert make_plan(hf_model, Precision(usual)).kept[name] == Caution.INDEXER.value


def test_the_command_shows_both(command):
    served_types.config("glm_moe_dsa").save_pretrained("model")
    rows = {line.split()[0]: line for line in command("plan", "model").stdout.splitlines() if line}
    attention = "model.layers.*.self_attn"
    assert f"kept: {Caution.INDEXER.value}" in rows[f"{attention}.indexer.wk.weight"]
    assert f"fp8_block: {Caution.FEEDS_INDEXER.value}" in rows[f"{attention}.q_a_proj.weight"]
