"""PEFT's models and folders work wherever a model is taken."""

import copy
import re
import shutil
import warnings

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import lowroll
from lowroll import Engine, LowrollError
from lowroll.engine.loading import fingerprint

import families
import folders
import tiny
from checks import assert_exact, assert_gradients_match, gradients, same_rollouts
from folders import sample
from mock_sglang import MockSglang, running

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def with_lora(model, size=0.1, **options):
    """Attach a LoRA adapter whose B matrices are random, with a standard deviation of `size`."""
    config = peft.LoraConfig(r=2, **{"target_modules": ["q_proj", "o_proj"], **options})
    with warnings.catch_warnings(action="ignore"):
        policy = peft.get_peft_model(model, config)
    for name, parameter in policy.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=size)
    return policy


def sample_after_sync(model, policy):
    engine = Engine(model, "fp8")
    engine.sync(policy)
    return sample(engine)


def test_a_peft_model_and_its_folder_are_planned_loaded_and_converted(saved, tmp_path, command):
    base = saved("qwen3_moe")
    # In a BF16 model, PEFT would round the experts' update before it is added.
    hf_model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    policy = with_lora(hf_model, target_parameters=EXPERTS)
    policy.save_pretrained(adapter := tmp_path / "adapter")
    expected = sample_after_sync(base, policy)
    before = copy.deepcopy(policy.state_dict())
    assert not same_rollouts(sample(Engine(base, "fp8")), expected)
    assert lowroll.plan(policy).quantized == lowroll.plan(base).quantized
    assert command("convert", base, "merged", "--adapter", adapter).returncode == 0
    random_state = torch.get_rng_state()
    for engine in (
        Engine(torch.compile(policy), "fp8"),
        Engine(folders.convert(policy, tmp_path / "out", "fp8")),
        Engine("merged"),
    ):
        assert same_rollouts(sample(engine), expected)
        assert engine.tokenizer
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(policy.state_dict(), before, rtol=0, atol=0)
    assert fingerprint(str(base), "fp8", adapter=None) == fingerprint(str(base), "fp8")
    assert fingerprint(str(base), "fp8", adapter=adapter) != fingerprint(str(base), "fp8")


def test_an_adapter_on_a_tied_head_leaves_the_embedding_alone():
    policy = with_lora(tiny.model("granitemoe"), target_modules=["lm_head"])
    rollouts = sample(Engine(policy, kv_format="fp32"))
    for rollout, logprobs in zip(rollouts, lowroll.score(policy, rollouts), strict=True):
        assert (rollout.logprobs - logprobs).abs().max() < 0.01


def test_an_adapter_of_a_text_part_fits_the_whole_model(tmp_path):
    families.model("qwen3_5_moe").save_pretrained(base := tmp_path / "model")
    policy = with_lora(AutoModelForCausalLM.from_pretrained(base))
    policy.save_pretrained(tmp_path / "a")
    engine = Engine(folders.convert(base, tmp_path / "out", "fp8", adapter=tmp_path / "a"))
    assert same_rollouts(sample(engine), sample_after_sync(base, policy))


def test_exact_mode_trains_dora_and_refuses_a_tuner_that_it_has_no_gradient_for():
    policy = with_lora(tiny.model("llama"), size=0.02, use_dora=True)
    rollouts = sample(engine := Engine(policy, kv_format="fp32"))
    expected = gradients(copy.deepcopy(policy), rollouts)
    assert_exact(lowroll.make_exact(policy, engine), rollouts)
    assert_gradients_match(gradients(policy, rollouts), expected, 0.05)

    other = peft.get_peft_model(tiny.model("llama"), peft.LoHaConfig(target_modules=["q_proj"]))
    with pytest.raises(LowrollError, match=r"no gradient for this peft\.tuners\.loha"):
        lowroll.score(lowroll.make_exact(other), rollouts)


def test_prompt_learning_is_refused_by_name(saved, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    policy = peft.get_peft_model(tiny.model("llama"), config)
    policy.save_pretrained(tmp_path / "a")
    for call in (
        Engine,
        lowroll.plan,
        Engine(saved("llama")).sync,
        lambda model: lowroll.convert(model, tmp_path / "out"),
        lambda _: lowroll.convert(saved("llama"), tmp_path / "out", adapter=tmp_path / "a"),
    ):
        with pytest.raises(LowrollError, match="PROMPT_TUNING learns a prompt"):
            call(policy)


def test_an_update_that_bf16_loses_is_warned_of_once_with_its_share(saved, tmp_path):
    base = saved("llama")
    policy = with_lora(tiny.model("llama"), size=2e-4)
    before = dict(tiny.model("llama").named_parameters())
    after = dict(copy.deepcopy(policy).merge_and_unload().named_parameters())
    update = torch.cat([(after[name] - before[name]).flatten() for name in before])
    lost = torch.cat([(after[name].bfloat16() - after[name]).flatten() for name in before])

    def losses(*calls):
        """Run each (function, argument), and return the percentages that were warned of."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            for call, argument in calls:
                call(argument)
        return [float(n) for w in caught for n in re.findall(r"loses (.*)% of", str(w.message))]

    loss = [pytest.approx(100 * (lost.norm() / update.norm()).item(), abs=3)]
    engine = Engine(base)
    untrained = with_lora(tiny.model("llama"), size=0)
    assert losses((engine.sync, untrained), (engine.sync, policy), (engine.sync, policy)) == loss
    assert losses((Engine, policy)) == loss
    with engine.watch(tmp_path / "updates"):
        remote = lowroll.connect(tmp_path / "updates")
        assert losses((remote.sync, policy), (remote.sync, policy)) == loss
    assert not losses((Engine(base, "fp8").sync, policy), (Engine, with_lora(tiny.model("llama"))))
    assert not losses((lambda out: lowroll.convert(policy, out, "bf16"), tmp_path / "fp32"))
    policy.save_pretrained(tmp_path / "a")
    converted = lambda out: lowroll.convert(base, out, "bf16", adapter=tmp_path / "a")  # noqa: E731
    assert losses((converted, tmp_path / "bf16")) == loss


def test_a_sync_into_an_external_engine_says_what_bf16_loses(saved, tmp_path):
    policy = with_lora(tiny.model("qwen3_moe"), size=2e-4)
    with (
        running(MockSglang(saved("qwen3_moe"))) as url,
        lowroll.connect(url, folder=tmp_path) as remote,
        pytest.warns(UserWarning, match="of the adapter's update"),
    ):
        remote.sync(policy)


def test_an_adapter_that_was_trained_merged_and_cannot_be_used_is_refused(saved, tmp_path):
    base = saved("llama")
    adapter = tmp_path / "adapter"
    with_lora(tiny.model("llama")).save_pretrained(adapter)
    (adapter / "base_model.json").write_text('{"format_version": 1, "dtype": "bfloat16"}')
    weights = adapter / "adapter_model.safetensors"

    def assert_refused(message, model=base):
        with pytest.raises(LowrollError, match=message):
            Engine(model, adapter=adapter)

    assert_refused("does not fit.*size mismatch", saved("qwen3"))
    assert_refused(
        "does not fit.*layers.2",
        tiny.save(tiny.model("llama", num_hidden_layers=3), tmp_path / "deep"),
    )
    assert_refused("is quantized", folders.convert(base, tmp_path / "fp8", "fp8"))
    assert_refused("load the adapter with PEFT", tiny.model("llama"))
    with pytest.raises(LowrollError, match="holds an adapter, not a model"):
        Engine(adapter)
    (adapter / "base_model.json").write_text('{"format_version": 2}')
    assert_refused(r"base_model\.json is from a later release")
    (adapter / "base_model.json").write_text('{"format_version": 1, "dtype": "int8"}')
    assert_refused(r"base_model\.json is not .*: dtype: ")
    (adapter / "base_model.json").unlink()
    weights.write_bytes(weights.read_bytes()[:-9])
    assert_refused(r"adapter_model\.safetensors is truncated")
    folders.edit_json(adapter / "adapter_config.json", lambda c: c.update(megatron_config={"a": 1}))
    assert_refused("import a module")
    weights.rename(weights.with_suffix(".bin"))
    assert_refused("never unpickles")
    shutil.rmtree(adapter)
    assert_refused("Found no adapter_config.json")
