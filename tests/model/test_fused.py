"""A fused decoder layer, against the same layer run operation by operation."""

import gc
import weakref
from dataclasses import replace
from unittest import mock

import pytest

from lowroll import Engine
from lowroll.engine import core_of
from lowroll.formats import scheme_for
from lowroll.kernels import cpu
from lowroll.model import InferenceModel, building

import families
import folders
import tiny
from checks import same_rollouts

FUSABLE = {
    "granitemoe": lambda: tiny.model("granitemoe"),
    "qwen3_moe": lambda: tiny.model("qwen3_moe"),  # a norm for each head, and a dense layer
    "olmoe": lambda: families.model("olmoe", clip_qkv=None),  # one norm for all heads
    "minimax_m2": lambda: families.model("minimax_m2"),  # a routing bias, and half a rotary
    "granite": lambda: tiny.model("granite", mlp_bias=True),
    "some windows": lambda: tiny.model(
        "qwen3", num_hidden_layers=3, use_sliding_window=True, sliding_window=4, max_window_layers=2
    ),
}


@pytest.mark.parametrize("name", FUSABLE)
def test_a_fused_layer_has_the_bits_of_an_unfused_one(name, monkeypatch):
    model = FUSABLE[name]()
    with mock.patch.object(cpu, "decoder_layers", wraps=cpu.decoder_layers) as bind:
        fused = folders.sample(Engine(model, "fp8"))
    sizes = [len(call.args[0]) for call in bind.call_args_list]
    assert sizes == ([1, 1] if name == "some windows" else [model.config.num_hidden_layers])
    choose = building.choose_kernels
    monkeypatch.setattr(building, "choose_kernels", lambda *a: replace(choose(*a), fused=None))
    monkeypatch.delattr(cpu, "decoder_layers")
    monkeypatch.delattr(cpu, "routed_experts")
    assert same_rollouts(fused, folders.sample(Engine(model, "fp8")))


def test_q_k_and_v_may_each_take_their_input_in_another_form(monkeypatch):
    model = families.model("granitemoe")
    plan = Engine(model, "int8").plan
    others = {"k_proj": "nvfp4", "v_proj": "int4"}
    entries = (
        replace(entry, scheme=scheme_for(format), activations="int8")
        if (format := others.get(entry.name.split(".")[-2]))
        else entry
        for entry in plan.entries
    )
    plan = replace(plan, entries=tuple(entries))
    fused = folders.sample(Engine(model, plan))
    monkeypatch.setattr(InferenceModel, "fuse_layers", lambda *_: None)
    assert same_rollouts(fused, folders.sample(Engine(model, plan)))


def test_a_fused_layer_follows_a_sync_and_keeps_no_retired_weight():
    engine = Engine(tiny.model("granitemoe"), "fp8")
    trained = tiny.model("granitemoe", seed=1)
    retired = [weakref.ref(parts[0]) for parts in core_of(engine).weights.matrices.values()]
    engine.sync(trained)
    engine.trim()
    gc.collect()
    assert not any(each() for each in retired)
    assert same_rollouts(folders.sample(engine), folders.sample(Engine(trained, "fp8")))
