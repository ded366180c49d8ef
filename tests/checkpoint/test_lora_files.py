"""Unmerged adapters on disk: ours in PEFT, and PEFT's as people publish them."""

import copy
import dataclasses
import json
import shutil
import warnings
from functools import partial

import lora
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import lowroll
from lowroll import Engine, LowrollError, score
from lowroll.checkpoint import lora_config
from lowroll.checkpoint.lora_files import read_lora, save_lora
from lowroll.model import ModelWeights
from lowroll.weights.lora import Lora, LoraFactors, adaptable, factor_shapes
from lowroll.weights.merging import merged_parameters

import families
import folders
import simulation
import tiny
from checks import same_rollouts
from folders import sample

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LAYER = "base_model.model.model.layers.0"
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def tiers(params, quick):
    """Leave only some of these cases in a plain run."""
    params = (pytest.param(case) if isinstance(case, str) else case for case in params)
    return [
        p
        if p.marks or p.values[0] in quick
        else pytest.param(*p.values, marks=pytest.mark.exhaustive)
        for p in params
    ]


@pytest.mark.parametrize("family", tiers(families.params(), ("gpt_oss", "llama4")))
def test_a_saved_adapter_gives_the_trained_bits_and_loads_in_peft(family, tmp_path):
    hf_model = families.model(family)
    engine = Engine(hf_model, "nvfp4", kv_format="fp32")
    # PEFT takes no adapter on the `out_proj` of Nemotron's Mamba layers.
    targets = [name for name in lora.everything(engine) if "mixer.out_proj" not in name]
    policy = lora.trained(engine, targets=targets)
    engine.sync(policy)
    rollouts = sample(engine)
    with policy.disable_adapter():
        policy.save_pretrained(tmp_path)
    loaded = Engine(hf_model, "nvfp4", kv_format="fp32", adapter=tmp_path)
    assert same_rollouts(sample(loaded), rollouts)

    rounded = simulation.with_nvfp4_weights(hf_model, engine.plan.entries)
    with warnings.catch_warnings(action="error"):  # PEFT only warns of missing keys
        in_peft = peft.PeftModel.from_pretrained(rounded, tmp_path)
    for theirs, rollout in zip(score(in_peft, rollouts), rollouts, strict=True):
        assert (theirs - rollout.logprobs).abs().max() < 1e-3


def read(folder, hf_model):
    return read_lora(folder, hf_model.config, lowroll.plan(hf_model, "bf16"))


def updates(adapters, plan):
    """Multiply each adapter out, as transformers holds its tensor."""
    found = {}
    for entry in plan.entries:
        if each := adapters.factors.get(entry.name):
            update = each.scale * each.a.mT @ each.b
            found[entry.name] = (update if entry.transposed else update.mT).reshape(entry.shape)
    return found


def assert_read_as_peft_has_it(folder, hf_model, peft_model, rename=lambda name: name):
    parameters = merged_parameters(peft_model).items()
    expected = {rename(name): p() - p.base for name, p in parameters if p.adapters}
    assert expected
    found = updates(read(folder, hf_model), lowroll.plan(hf_model, "bf16"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


def by_peft(hf_model, folder, dtype=torch.float32, **options):
    """Save a random adapter with PEFT, and return PEFT's model."""
    options = {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "o_proj"], **options}
    with warnings.catch_warnings(action="ignore"):
        wrapped = peft.get_peft_model(copy.deepcopy(hf_model), peft.LoraConfig(**options))
        for name, parameter in wrapped.named_parameters():
            if "lora_" in name:
                parameter.data.copy_((0.1 * torch.randn(parameter.shape)).to(dtype))
        wrapped.save_pretrained(folder)
    edit_weights(folder, lambda own: own.update({key: t.to(dtype) for key, t in own.items()}))
    return wrapped


def edit_weights(folder, edit):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
    edit(tensors)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / WEIGHTS)


def edit_config(folder, **changes):
    folders.edit_json(folder / CONFIG, lambda config: config.update(changes))


PUBLISHED = {
    "bf16": ("llama", {"dtype": torch.bfloat16, "lora_dropout": 0.1, "task_type": "CAUSAL_LM"}),
    "fp16": ("llama", {"dtype": torch.float16, "use_rslora": True}),
    "regex": ("llama", {"target_modules": r"(?i).*\.1\.(MLP|self_attn)\.[kud].*"}),
    "all-linear": ("llama", {"target_modules": "all-linear", "exclude_modules": r".*0\.mlp.*"}),
    "layers": ("llama", {"layers_to_transform": 1, "init_lora_weights": "gaussian"}),
    "layers_pattern": ("llama", {"layers_to_transform": [0], "layers_pattern": "layers"}),
    "patterns": (
        "llama",
        {"rank_pattern": {"1.self_attn.q_proj": 5}, "alpha_pattern": {"o_.*": 1}},
    ),
    "stacks": ("qwen3_moe", {"target_parameters": EXPERTS, "rank_pattern": {"down_proj": 1}}),
    "one stack": ("gpt_oss", {"target_modules": [], "target_parameters": EXPERTS[:1]}),
    "names of transformers 4": ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj"]}),
    "a weight": (
        "llama",
        {"target_parameters": ["up_proj.weight"], "alpha_pattern": {"weight": 1}},
    ),
}


@pytest.mark.parametrize("case", tiers(PUBLISHED, ("stacks",)))
def test_what_peft_saves_is_read_as_peft_has_it(case, tmp_path):
    model_type, options = PUBLISHED[case]
    hf_model = (tiny.model if model_type in tiny.FAMILIES else families.model)(model_type)
    wrapped = by_peft(hf_model, tmp_path, **options)
    (tmp_path / CONFIG).write_text((tmp_path / CONFIG).read_text(), encoding="utf-8-sig")
    assert_read_as_peft_has_it(tmp_path, hf_model, wrapped)

    # Written again, with its several ranks and scales, it is the same to both readers.
    adapters, plan = read(tmp_path, hf_model), lowroll.plan(hf_model, "bf16")
    save_lora(again := tmp_path / "again", adapters, hf_model.config, plan)
    for name, factors in read(again, hf_model).factors.items():
        torch.testing.assert_close(vars(factors), vars(adapters.factors[name]), rtol=0, atol=0)
    reloaded = peft.PeftModel.from_pretrained(copy.deepcopy(hf_model), again)
    assert_read_as_peft_has_it(tmp_path, hf_model, reloaded)


@pytest.mark.parametrize(
    ("model_type", "block", "names"),
    [
        ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")),
        ("mixtral", "block_sparse_moe", ("w1", "w3", "w2")),
    ],
)
def test_an_adapter_for_each_expert_becomes_one_for_the_stack(model_type, block, names, tmp_path):
    hf_model = families.model(model_type)
    experts, hidden, inner = hf_model.model.layers[0].mlp.experts.down_proj.shape
    tensors = {}
    for layer in range(hf_model.config.num_hidden_layers):
        for expert in range(experts):
            for name in names:
                n, k = (hidden, inner) if name == names[2] else (inner, hidden)
                module = f"base_model.model.model.layers.{layer}.{block}.experts.{expert}.{name}"
                tensors[f"{module}.lora_A.weight"] = 0.1 * torch.randn(3, k)
                tensors[f"{module}.lora_B.weight"] = 0.1 * torch.randn(n, 3)
    save_file(tensors, tmp_path / WEIGHTS)
    config = {"peft_type": "LORA", "r": 3, "lora_alpha": 6, "target_modules": names}
    (tmp_path / CONFIG).write_text(json.dumps(config))
    in_peft = peft.PeftModel.from_pretrained(copy.deepcopy(hf_model), tmp_path)
    assert_read_as_peft_has_it(tmp_path, hf_model, in_peft)

    # PEFT reads none of these: an expert without an adapter, and up with an alpha of its own.
    plan, stack = lowroll.plan(hf_model, "bf16"), "model.layers.0.mlp.experts.gate_up_proj"
    expected = updates(read(tmp_path, hf_model), plan)[stack]
    expected[1] = 0
    expected[:, inner:] *= 2
    edit_weights(tmp_path, lambda own: [own.pop(key) for key in tensors if ".experts.1." in key])
    edit_config(tmp_path, alpha_pattern={names[1]: 12})
    adapters = read(tmp_path, hf_model)
    assert adapters.factors[stack].rank == 6
    torch.testing.assert_close(updates(adapters, plan)[stack], expected)


@pytest.mark.parametrize("parameters", [EXPERTS, EXPERTS[:1]])
def test_an_early_peft_put_a_on_the_experts_outputs(parameters, tmp_path):
    """Here gate and up are square, so that only down or the version shows it."""
    hf_model = tiny.model("qwen3_moe", hidden_size=64, moe_intermediate_size=32)
    wrapped = by_peft(hf_model, tmp_path, target_modules=[], target_parameters=parameters)
    experts = hf_model.config.num_experts

    def swap(tensors):
        for key in [key for key in tensors if "lora_A" in key]:
            other = key.replace("lora_A", "lora_B")
            a, b = tensors[key], tensors[other]
            tensors[key] = b.unflatten(1, (-1, experts)).permute(2, 1, 0).flatten(0, 1)
            tensors[other] = a.unflatten(0, (experts, -1)).permute(2, 1, 0).flatten(1)

    edit_weights(tmp_path, swap)
    if len(parameters) == 1:
        edit_config(tmp_path, peft_version="0.18.1")
    assert_read_as_peft_has_it(tmp_path, hf_model, wrapped)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3_5_moe", "llama4"])
def test_a_multimodal_model_and_its_text_part_take_each_others_adapters(family, tmp_path):
    (whole := families.model(family)).save_pretrained(tmp_path / "model")
    text = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert type(text) is not type(whole)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    rename = lowroll.planning.multimodal.name_translator
    wrapped = by_peft(text, tmp_path / "text", target_parameters=stacks)
    assert_read_as_peft_has_it(tmp_path / "text", whole, wrapped, rename(whole.state_dict()))
    wrapped = by_peft(whole, tmp_path / "whole", target_modules=r".*language_model.*[qo]_proj")
    assert_read_as_peft_has_it(tmp_path / "whole", text, wrapped, rename(text.state_dict()))

    by_peft(whole, tmp_path / "tower", target_modules=r".*(\.q_proj|\.qkv)")
    for hf_model in (whole, text):
        with pytest.warns(UserWarning, match="Left out the adapters of .*vis"):
            assert read(tmp_path / "tower", hf_model).factors


def test_every_setting_of_peft_is_applied_without_effect_or_refused_by_name():
    known = [*lora_config._APPLIED, *lora_config._WITHOUT_EFFECT]
    known += [*lora_config._MERGEABLE, *lora_config._NOT_MERGEABLE]
    assert len(known) == len(set(known))
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= set(known)


@pytest.fixture
def refused(saved, tmp_path, monkeypatch):
    """A function that changes a copy of a good adapter, and expects a refusal before loading."""
    by_peft(tiny.model("qwen3_moe"), tmp_path / "good", target_parameters=EXPERTS)
    monkeypatch.setattr(ModelWeights, "stage", lambda *_: pytest.fail("The weights were loaded."))

    def check(message, edit=None, model=None, **changes):
        shutil.rmtree(folder := tmp_path / "bad", ignore_errors=True)
        shutil.copytree(tmp_path / "good", folder)
        edit_config(folder, **changes)
        if edit:
            edit(folder)
        with pytest.raises(LowrollError, match=message):
            Engine(model, adapter=folder) if model else read_lora(folder, config, plan)

    config, plan = tiny.model("qwen3_moe").config, lowroll.plan(saved("qwen3_moe"), "bf16")
    return check


def test_a_feature_that_is_not_applied_is_refused_by_name(refused, saved):
    refused(r"DoRA \(use_dora\).*lowroll convert", model=saved("qwen3_moe"), use_dora=True)
    for key in (*lora_config._MERGEABLE, *lora_config._NOT_MERGEABLE, "next_year"):
        refused(key, **{key: [1]})
    for init in ("pissa", "pissa_niter_4", "OLoRA", "loftq", "corda", "astra", "lora_ga", ["x"]):
        refused("base weights", init_lora_weights=init)
    refused("the tuner 'IA3'", peft_type="IA3")
    refused("trained biases", bias="lora_only")
    refused("task_type is .SEQ_CLS", task_type="SEQ_CLS")

    def adding(*keys):
        return partial(edit_weights, edit=lambda own: own.update({k: torch.ones(2) for k in keys}))

    for module, job in (("model.layers.0.mlp.gate", "router"), ("lm_head", "LM head")):
        keys = (f"base_model.model.{module}.lora_{letter}.weight" for letter in "AB")
        refused(rf"factors for {module} \({job}.*lowroll convert", adding(*keys))
    refused("embed_tokens.lora_embedding_A", adding("model.embed_tokens.lora_embedding_A"))
    refused("no layer model.layers.0.qq", adding(*(f"{LAYER}.qq.lora_{x}.weight" for x in "AB")))
    refused("lacks model.layers.0.qq.lora_B", adding(f"{LAYER}.qq.lora_A.weight"))


def test_damaged_files_and_another_model_are_refused(refused, saved, tmp_path):
    key = f"{LAYER}.self_attn.q_proj.lora_B.weight"
    weights = lambda edit: partial(edit_weights, edit=edit)  # noqa: E731
    refused("nan in lora_B of .*q_proj", weights(lambda own: own[key].fill_(torch.nan)))
    refused("int8", weights(lambda own: own.update({key: own[key].to(torch.int8)})))
    refused("does not fit", weights(lambda own: own.update({key: own[key].flatten()})))
    refused("adapts no layer", weights(dict.clear))
    refused("is truncated", lambda f: (f / WEIGHTS).write_bytes((f / WEIGHTS).read_bytes()[:-9]))
    refused("never unpickles", lambda f: (f / WEIGHTS).rename(f / "adapter_model.bin"))
    refused("as JSON", lambda f: (f / CONFIG).write_text("{"))
    refused("gives the rank 4", r=4)
    refused("lora_alpha is null", lora_alpha=None)
    refused("no regular expression", alpha_pattern={"(": 1})
    refused("o_proj.* does not target", target_modules=["q_proj"])
    refused("2 pairs of factors .* select 1", target_parameters=EXPERTS[:1])
    refused("does not fit.* no layer model.layers.2.self_attn", model=saved("llama"))
    for message, changes in {
        "targets model.layers.3.self_attn.._proj, and has no factors": {"num_hidden_layers": 4},
        "gives the rank 2 for each of 2 experts": {"num_experts": 2},
        "144 inputs and 64 outputs": {"moe_intermediate_size": 32},
    }.items():
        refused(message, model=tiny.model("qwen3_moe", **changes))


@pytest.mark.exhaustive
def test_an_adapter_for_other_weights_is_refused_and_one_for_another_format_is_not(
    saved, tmp_path, monkeypatch
):
    base = saved("granitemoe")
    stored = folders.convert(base, tmp_path / "fp8", "fp8")
    policy = lora.trained(engine := Engine(base, "fp8"))
    policy.save_pretrained(tmp_path / "a")
    engine.sync(policy)
    assert same_rollouts(sample(Engine(stored, adapter=tmp_path / "a")), sample(engine))
    info = json.loads((tmp_path / "a/base_model.json").read_text())
    assert (info["model"], info["format"]) == (str(base), "fp8_block")
    for call in (Engine, lowroll.plan, lambda model: lowroll.convert(model, tmp_path / "out")):
        with pytest.raises(LowrollError, match=r"holds only adapters.*save_pretrained"):
            call(policy)

    other = tiny.save(tiny.model("granitemoe", seed=1), tmp_path / "other")
    monkeypatch.setattr(ModelWeights, "stage", lambda *_: pytest.fail("The weights were loaded."))
    for call in (Engine, partial(lowroll.convert, out=tmp_path / "out")):
        with pytest.raises(LowrollError, match="is for another model"):
            call(other, adapter=tmp_path / "a")


def test_a_save_that_fails_leaves_the_old_adapter(tmp_path, monkeypatch):
    hf_model = tiny.model("llama")
    plan = lowroll.plan(hf_model, "bf16")

    def save(rank, value=1.0, folder=tmp_path):
        entry = adaptable(plan)[0]
        a, b = (torch.full(shape, value) for shape in factor_shapes(entry, rank))
        save_lora(folder, Lora({entry.name: LoraFactors(a, b, 0.1)}), hf_model.config, plan)

    (tmp_path / "notes.txt").write_text("mine")
    save(3)
    before = folders.contents(tmp_path)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    with pytest.raises(LowrollError, match="lora_A of"):
        save(2, torch.nan)
    with pytest.raises(LowrollError, match="Cannot save the adapters"):
        save(2, folder=tmp_path / "notes.txt")

    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("lowroll.checkpoint.lora_files.save_file", fill_the_disk)
    with pytest.raises(LowrollError, match="No space left"):
        save(2)
    assert folders.contents(tmp_path) == before


def test_an_adapter_is_found_on_a_mock_of_the_hub(tmp_path, monkeypatch):
    wrapped = by_peft(hf_model := tiny.model("llama"), tmp_path)

    def download(repository, name):
        if repository != "org/adapter" or not (tmp_path / name).exists():
            raise lowroll.planning.hf_models.hub.EntryNotFoundError(name)
        return str(tmp_path / name)

    monkeypatch.setattr("lowroll.planning.hf_models.hf_hub_download", download)
    assert_read_as_peft_has_it("org/adapter", hf_model, wrapped)
    with pytest.raises(LowrollError, match=r"Found no adapter_config\.json in org/other"):
        read("org/other", hf_model)
