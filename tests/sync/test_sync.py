"""Syncs within one process: what a policy may be, and what becomes of running requests."""

import copy
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM

import lowroll
from lowroll import Engine, LowrollError
from lowroll.engine import core_of

import families
import folders
import serving
import tiny
from checks import assert_exact, same_rollouts
from outside import PEER_PROGRAMS

DOWN = "model.layers.0.mlp.experts.down_proj"


def sample(engine):
    """Sample from a prompt that fills two pages, so that a second call finds them cached."""
    return engine.generate([list(range(40))], n=2, max_tokens=6)


@pytest.fixture
def engine(saved):
    return Engine(saved("qwen3_moe"), "fp8")


@pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_moe"])
@pytest.mark.parametrize("seed", [0, 1], ids=["unchanged", "changed"])
def test_a_sync_equals_a_fresh_load(saved, model_type, seed):
    engine = Engine(saved(model_type), "fp8")
    policy = tiny.model(model_type, seed)
    assert sample(engine)[0].version == 0
    assert engine.sync(policy) == 1
    rollouts = sample(engine)
    assert (rollouts[0].version, engine.stats.cached_tokens) == (1, 0)
    assert same_rollouts(rollouts, sample(Engine(policy, "fp8")))


def test_tensors_may_be_named_as_on_disk(engine, tmp_path):
    tiny.save(tiny.model("qwen3_moe", seed=1), tmp_path)
    engine.sync(iter(load_file(tmp_path / "model.safetensors").items()))
    assert same_rollouts(sample(engine), sample(Engine(tmp_path, "fp8")))


def test_the_engine_keeps_its_own_copy(engine):
    policy = tiny.model("qwen3_moe", seed=1)
    engine.sync(policy)
    before = sample(engine)
    tiny.randomize(policy, seed=2)
    assert same_rollouts(sample(engine), before)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda t: t.update({DOWN: t[DOWN].mT}), f"{DOWN} has the shape"),
        (lambda t: t.pop(DOWN), r"missing: model.layers.0.mlp.experts.0.down_proj.weight"),
        (lambda t: t[DOWN][4, 1, 2].fill_(torch.inf), rf"inf in {DOWN} at \[4, 1, 2\]"),
        (lambda t: t.update({"model.nrom.weight": torch.ones(1)}), "Did you mean 'model.norm"),
        (lambda t: t.update({DOWN: t[DOWN].to(torch.float8_e4m3fn)}), "not torch.float8"),
    ],
)
def test_a_bad_update_changes_nothing(engine, corrupt, message):
    before = sample(engine)
    tensors = tiny.model("qwen3_moe", seed=1).state_dict()
    corrupt(tensors)
    with pytest.raises(LowrollError, match=message):
        engine.sync(tensors.items())
    assert engine.version == 0
    assert same_rollouts(sample(engine), before)


def test_a_generator_is_consumed_one_tensor_at_a_time(engine):
    references = []
    alive_counts = []

    def tensors():
        for name, tensor in tiny.model("qwen3_moe", seed=1).state_dict().items():
            alive_counts.append(sum(reference() is not None for reference in references))
            array = tensor.numpy().copy()
            references.append(weakref.ref(array))
            yield name, torch.from_numpy(array)

    engine.sync(tensors())
    assert max(alive_counts) <= 2 < len(alive_counts)


def test_a_calibrated_kv_scale_outlasts_a_sync(saved, tmp_path):
    folder = folders.convert(saved("qwen3_moe"), tmp_path / "out", "fp8", kv_format="fp8")
    folders.edit_weights(folder, lambda w: [w[k].fill_(0.02) for k in w if k.endswith("k_scale")])
    engine = Engine(folder, kv_format="fp8")
    before = sample(engine)
    engine.sync(tiny.model("qwen3_moe"))
    assert same_rollouts(sample(engine), before)
    key_scales = [k_scale for k_scale, _ in core_of(engine).weights.scales.kv.values()]
    assert key_scales == [pytest.approx(0.02)] * 3


def test_a_policy_may_leave_out_its_vision_tower():
    policy = families.model("qwen3_5_moe", seed=1)
    engine = Engine(families.model("qwen3_5_moe"), "fp8")
    engine.sync({k: v for k, v in policy.state_dict().items() if ".visual." not in k})
    assert same_rollouts(sample(engine), sample(Engine(policy, "fp8")))


def test_compiled_and_checkpointed_modules_are_unwrapped(engine):
    policy = tiny.model("qwen3_moe", seed=1)
    expected = sample(Engine(policy, "fp8"))
    policy.model.layers[0] = torch.compile(policy.model.layers[0])
    policy.model.layers[1] = checkpoint_wrapper(policy.model.layers[1])
    for given in (torch.compile(policy), torch.compile(policy).named_parameters()):
        engine.sync(given)
        assert same_rollouts(sample(engine), expected)


def with_lora(**options):
    config = peft.LoraConfig(r=2, init_lora_weights=False, **options)
    return peft.get_peft_model(tiny.model("qwen3_moe"), config)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_is_merged_as_peft_merges_it_and_the_policy_is_left_alone(engine):
    policy = with_lora(
        target_modules=["q_proj", "o_proj", "embed_tokens"],
        target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
        modules_to_save=["lm_head"],
    )
    policy.lm_head.modules_to_save["default"].weight.data.mul_(0.5)
    base = sample(engine)
    before = copy.deepcopy(policy.state_dict())
    merged = sample(Engine(copy.deepcopy(policy).merge_and_unload(), "fp8"))
    engine.sync(policy)
    assert same_rollouts(sample(engine), merged)
    assert not same_rollouts(merged, base)
    assert all(torch.equal(before[name], tensor) for name, tensor in policy.state_dict().items())
    with policy.disable_adapter():
        engine.sync(policy)
    assert same_rollouts(sample(engine), base)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"], use_dora=True),
        peft.LoraConfig(r=2, target_modules=["q_proj"], lora_bias=True),
        peft.LoraConfig(r=2, target_modules=["q_proj"], trainable_token_indices=[3, 5]),
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
        peft.LoHaConfig(r=2, target_modules=["v_proj"]),
        peft.VeraConfig(r=4, target_modules=["q_proj"]),
        peft.LNTuningConfig(target_modules=["input_layernorm"]),
    ],
    ids=["dora", "bias", "tokens", "ia3", "loha", "vera", "norms"],
)
def test_any_tuner_is_merged_as_peft_merges_it(saved, config):
    engine = Engine(saved("llama"), "fp8")
    policy = peft.get_peft_model(tiny.model("llama"), config)
    for parameter in (p for p in policy.parameters() if p.requires_grad):
        parameter.data.add_(torch.randn_like(parameter) / 10)
    base = sample(engine)
    before = copy.deepcopy(policy.state_dict())
    engine.sync(policy)
    assert not same_rollouts(rollouts := sample(engine), base)
    torch.testing.assert_close(policy.state_dict(), before, rtol=0, atol=0)
    engine.sync(policy.merge_and_unload())
    assert same_rollouts(sample(engine), rollouts)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "llama4"])
def test_a_wrapper_and_its_text_part_are_interchangeable(family, tmp_path):
    wrapper = families.model(family, seed=1)
    wrapper.save_pretrained(tmp_path / "whole")
    text = AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    text.save_pretrained(tmp_path / "text")
    engines = (
        Engine(tmp_path / "whole", lowroll.plan(text, "fp8")),
        Engine(tmp_path / "text", lowroll.plan(wrapper, "fp8")),
    )
    expected = sample(engines[0])
    assert same_rollouts(sample(engines[1]), expected)
    tiny.randomize(changed := copy.deepcopy(text), seed=2)
    for engine, policy in zip(engines, (text, wrapper), strict=True):
        with engine.watch(folder := tmp_path / engine.plan.model_type):
            for sync in (engine.sync, lowroll.connect(folder).sync):
                sync(changed)
                assert not same_rollouts(sample(engine), expected)
                sync(policy)
                assert same_rollouts(sample(engine), expected)
        assert_exact(lowroll.make_exact(policy, engine), expected)


@pytest.mark.slow
def test_ddp_and_sharded_policies_sync_from_two_ranks(engine, saved, tmp_path):
    program = PEER_PROGRAMS / "ranks.py"
    with serving.served(engine) as url:
        arguments = url, saved("qwen3_moe"), tmp_path / "store"
        ranks = [subprocess.Popen([sys.executable, program, rank, *arguments]) for rank in "01"]
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    policy = tiny.model("qwen3_moe")
    for parameter in policy.parameters():
        parameter.data.mul_(0.5)
    assert engine.version == 1
    assert same_rollouts(sample(engine), sample(Engine(policy, "fp8")))


LONG = {"prompts": [[1, 2, 3], [4]], "n": 2, "max_tokens": 30, "ignore_eos": True}


def during_a_sync(engine, running):
    """Return rollouts that had drawn five tokens when a sync was committed."""
    steps = []
    policy = tiny.model("qwen3_moe", seed=1)

    def progress(_):
        steps.append(None)
        if len(steps) == 5:
            assert engine.sync(policy, running=running) == 1

    return engine.generate(**LONG, progress=progress)


def test_by_default_running_requests_finish_on_the_old_weights(engine):
    expected = engine.generate(**LONG)
    rollouts = during_a_sync(engine, "wait")
    assert same_rollouts(rollouts, expected)
    assert {(r.version, r.later_versions) for r in rollouts} == {(0, ())}
    assert sample(engine)[0].version == 1


def test_aborted_requests_end_with_what_they_have(engine):
    for whole, cut in zip(engine.generate(**LONG), during_a_sync(engine, "abort"), strict=True):
        assert (cut.finish_reason, cut.version, cut.token_ids) == ("abort", 0, whole.token_ids[:5])
    pool = core_of(engine).scheduler.pool
    assert pool.num_free == pool.num_pages


def test_kept_requests_go_on_with_nothing_cached_of_the_old_weights(engine):
    before = engine.generate(**LONG)
    rollouts = during_a_sync(engine, "keep")
    for old, mixed, (new, _) in zip(before, rollouts, engine.evaluate(rollouts), strict=True):
        assert (mixed.version, mixed.later_versions) == (0, ((5, 1),))
        assert torch.equal(mixed.logprobs[:5], old.logprobs[:5])
        assert torch.equal(mixed.logprobs[5:], new[range(30), mixed.token_ids][5:])


def test_threads_that_generate_beside_syncs_each_see_one_whole_version(engine):
    policies = [tiny.model("qwen3_moe", seed) for seed in (0, 1)]
    expected = [sample(Engine(policy, "fp8")) for policy in policies]
    stop = threading.Event()

    def generate(_):
        seen = set()
        while not stop.is_set():
            rollouts = sample(engine)
            assert same_rollouts(rollouts, expected[rollouts[0].version % 2])
            seen.add(rollouts[0].version)
        return seen

    with ThreadPoolExecutor(3) as pool:
        results = pool.map(generate, range(3))
        try:
            for version in range(1, 9):
                engine.sync(policies[version % 2])
                sample(engine)
        finally:
            stop.set()
    assert len(set().union(*results)) > 2


def test_of_two_updates_at_once_one_is_refused(engine):
    def tensors():
        with pytest.raises(LowrollError, match="Another update is in progress"):
            engine.sync(tiny.model("qwen3_moe", seed=2))
        yield from tiny.model("qwen3_moe", seed=1).state_dict().items()

    assert engine.sync(tensors()) == 1
    assert same_rollouts(sample(engine), sample(Engine(tiny.model("qwen3_moe", seed=1), "fp8")))
