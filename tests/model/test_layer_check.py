"""The check at load, against faults that are planted in declarations and in transformers' code."""

import sys
from dataclasses import replace

import pytest
import torch

from lowroll import Engine, LowrollError, Routing, make_exact, planning
from lowroll.kernels import ActivationFunction
from lowroll.model import check_layers, layer_check
from lowroll.planning.families import FAMILIES

import families
import tiny


@pytest.fixture(autouse=True)
def _forget_earlier_checks(monkeypatch):
    monkeypatch.setattr(layer_check, "_passed", set())


def without_weights(hf_model, folder):
    """Save only the configuration, so that a refusal shows that no weight had to be read."""
    hf_model.config.save_pretrained(folder)
    return folder


LONG = {"sliding_window": 4096, "attention_chunk_size": 8192, "swiglu_limit": 7.0}


@pytest.mark.parametrize(
    ("name", "declared", "layer"),
    [
        ("ernie4_5_moe", {"interleaved_rotary": lambda config: False}, "0.self_attn"),
        ("hunyuan_v1_moe", {"norm_after_rotary": False}, "0.self_attn"),
        ("mixtral", {"window": lambda module: None}, "0.self_attn"),
        ("mixtral", {"window": lambda module: module.config.sliding_window + 1}, "0.self_attn"),
        ("llama4", {"chunk": lambda module: None}, "0.self_attn"),
        ("llama4", {"weight_on_input": False}, "0.feed_forward"),
        ("gpt_oss", {"function": lambda m: ActivationFunction("gpt_oss", alpha=m.alpha)}, "0.mlp"),
        ("gemma4", {"function": lambda module: ActivationFunction()}, "0.mlp"),
        ("gemma4", {"routing": lambda config: Routing(top_k=2)}, "0.experts"),
    ],
)
def test_a_wrong_declaration_is_refused(name, declared, layer, monkeypatch, tmp_path):
    """Windows and limits have their published sizes, which no few tokens would reach."""
    changes = {key: value for key, value in LONG.items() if key in families.SETTINGS[name]}
    folder = without_weights(families.model(name, **changes), tmp_path)
    monkeypatch.setitem(FAMILIES, name, replace(FAMILIES[name], **declared))
    with pytest.raises(LowrollError, match=rf"would run this {name} .*layers\.{layer} is .*% off"):
        Engine(folder)


def scale_results(monkeypatch, module, factor):
    """Change the class of a module as a release of transformers might."""
    forward = type(module).forward

    def scaled(*args, **kwargs):
        output = forward(*args, **kwargs)
        return (output[0] * factor, *output[1:]) if isinstance(output, tuple) else output * factor

    monkeypatch.setattr(type(module), "forward", scaled)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("deepseek_v3", "model.layers.0.self_attn"),
        ("nemotron_h", "model.layers.0.mixer"),
        ("nemotron_h", "model.layers.2.mixer"),  # attention, after two layers of other kinds
        ("qwen3_next", "model.layers.0.linear_attn"),
        ("lfm2_moe", "model.layers.0.conv"),
        ("olmoe", "model.layers.0.input_layernorm"),
        ("gemma4", "model.language_model.embed_tokens"),
    ],
)
def test_a_change_of_a_thousandth_in_transformers_is_refused(name, module, monkeypatch):
    hf_model = families.model(name)
    changed = hf_model.get_submodule(module)
    scale_results(monkeypatch, changed, 1.001)
    for load in (Engine, make_exact):
        with pytest.raises(LowrollError, match=f"0.10% off transformers' {type(changed).__name__}"):
            load(hf_model)


def test_logits_that_transformers_treats_further_are_refused(monkeypatch):
    hf_model = tiny.model("llama")
    forward = type(hf_model).forward

    def capped(*args, **kwargs):
        output = forward(*args, **kwargs)
        return replace(output, logits=30 * (output.logits / 30).tanh())

    monkeypatch.setattr(type(hf_model), "forward", capped)
    with pytest.raises(LowrollError, match="the LM head is"):
        Engine(hf_model)


def test_a_layer_with_llamas_children_that_adds_otherwise_runs_as_transformers_does(monkeypatch):
    def parallel(self, hidden_states, **kwargs):
        attention, _ = self.self_attn(self.input_layernorm(hidden_states), **kwargs)
        return hidden_states + attention + self.mlp(self.post_attention_layernorm(hidden_states))

    hf_model = tiny.model("qwen3")
    monkeypatch.setattr(type(hf_model.model.layers[0]), "forward", parallel)
    (rollout,) = Engine(hf_model, kv_format="fp32").generate([[5, 6, 7]], max_tokens=1)
    expected = hf_model(torch.tensor([[5, 6, 7]])).logits[0, -1].log_softmax(-1)
    assert rollout.logprobs.item() == pytest.approx(expected[rollout.token_ids].item(), abs=1e-4)


def test_a_model_that_transformers_cannot_run_on_the_cpu_loads_with_a_warning(monkeypatch):
    def needs_a_gpu(*args, **kwargs):
        raise ValueError("Pointer argument cannot be accessed from Triton")

    hf_model = tiny.model("llama")
    monkeypatch.setattr(sys.modules[type(hf_model).__module__], "apply_rotary_pos_emb", needs_a_gpu)
    with pytest.warns(UserWarning, match="layers are not checked .* Pointer argument"):
        Engine(hf_model)


def test_the_check_leaves_the_callers_random_numbers_alone():
    hf_model = families.model("gemma4")
    state = torch.get_rng_state()
    Engine(hf_model)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_checks_do_not_go_through_onednn_which_may_round_fp32_to_bf16(monkeypatch):
    def linear(*args):
        modes.add(torch.backends.mkldnn.enabled)
        return original(*args)

    modes = set()
    original = torch.nn.functional.linear
    hf_model = planning.meta_model(tiny.config("qwen3_moe"))
    plan = planning.make_plan(hf_model)
    monkeypatch.setattr(torch.nn.functional, "linear", linear)
    check_layers(hf_model.config, plan, planning.moe_blocks(hf_model, plan))
    assert modes == {False}
    assert torch.backends.mkldnn.enabled


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error:lowroll's layers")
@pytest.mark.parametrize(
    "name",
    [
        "Qwen--Qwen3.5-35B-A3B",
        "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
        "openai--gpt-oss-20b",
        pytest.param("deepseek-ai--DeepSeek-R1", marks=pytest.mark.long),
    ],
)
def test_a_published_model_passes_at_its_full_size(shared, name):
    config = planning.read_config(shared / "configs" / name)
    hf_model = planning.meta_model(config)
    plan = planning.make_plan(hf_model)
    check_layers(config, plan, planning.moe_blocks(hf_model, plan))
    assert len(layer_check._passed) == 1
