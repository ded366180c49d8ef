"""`quantize_head`: an LM head in INT8, tied or not, from its plan to training."""

import copy
import json
from pathlib import Path

import pytest
import torch

import lowroll
from lowroll import Engine, LowrollError, make_exact
from lowroll.planning import plan_file

import families
import folders
import serving
import simulation
import tiny
from checks import assert_exact, assert_gradients_match, gradients, same_rollouts

TIED, UNTIED = "granitemoe", "qwen3_moe"
BOTH = pytest.mark.parametrize("name", [TIED, UNTIED])


def model(name, seed=0):
    return tiny.model(name, seed, **tiny.GROUPED)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(model(TIED), tmp_path_factory.mktemp("tied"))


@BOTH
def test_values_and_gradients_are_those_of_a_rounded_head_in_transformers(name):
    hf_model = model(name)
    engine = Engine(hf_model, quantize_head=True, kv_format="fp32")
    rollouts = folders.sample(engine)
    simulated = copy.deepcopy(hf_model)
    head = simulated.lm_head
    head.weight.data.copy_(simulation.int8_groups(head.weight, torch.bfloat16))
    head.register_forward_pre_hook(lambda _, args: (simulation.int8_groups(*args),))
    # An input on the other side of a tie changes that one token's logits.
    assert simulation.gaps(simulated, rollouts).median() < 1e-5
    assert simulation.gaps(hf_model, rollouts).median() > 1e-3

    unrounded = gradients(copy.deepcopy(hf_model), rollouts)
    policy = make_exact(hf_model, "bf16", quantize_head=True, kv_format="fp32")
    assert_exact(policy, rollouts)
    ours = gradients(policy, rollouts)
    assert_gradients_match(ours, gradients(simulated, rollouts), 1e-3)
    with pytest.raises(AssertionError):
        assert_gradients_match(ours, unrounded, 1e-3)
    with pytest.raises(LowrollError, match="engine settles every setting"):
        make_exact(policy, engine, quantize_head=True)


@pytest.mark.long
@pytest.mark.parametrize("name", families.NAMES)
def test_every_family_is_exact_with_it(name):
    hf_model = families.model(name)
    engine = Engine(hf_model, "int8", quantize_head=True)
    assert engine.plan.format == "int8+int8_head"
    assert_exact(make_exact(hf_model, engine), folders.sample(engine))


@BOTH
def test_only_the_head_changes_and_a_plan_file_keeps_it(name, tmp_path):
    hf_model = model(name)
    plain, plan = (lowroll.plan(hf_model, "nvfp4", quantize_head=each) for each in (False, True))
    (head,) = set(plan.entries) - set(plain.entries)
    assert head.name == ("model.embed_tokens.weight" if name == TIED else "lm_head.weight")
    assert (head.scheme.name, head.activations) == ("int8", "dynamic")
    assert plain.bytes_after - plan.bytes_after == tiny.VOCABULARY * 192 * (2 - 1 - 2 / 32)

    plan_file.save(plain, "m", path := tmp_path / "p.json")
    assert "lm_head" not in path.read_text()
    added = lowroll.plan(hf_model, path, quantize_head=True)
    plan_file.save(added, "m", path)
    for each in (plan, added, lowroll.plan(hf_model, path)):
        assert (each.format, each.head) == ("nvfp4+int8_head", head)
    path.write_text(path.read_text().replace('"int8"', '"fp8"'))
    with pytest.raises(LowrollError, match=r"gives the LM head fp8_block\. It takes only int8"):
        lowroll.plan(hf_model, path)


def test_a_checkpoint_as_stored_takes_it_and_a_tied_matrix_is_held_once(folder, tmp_path):
    stored = folders.convert(folder, tmp_path / "nvfp4", "nvfp4")
    plain, engine = Engine(stored), Engine(stored, activations="none", quantize_head=True)
    assert plain.weight_bytes - engine.weight_bytes > 0.8 * tiny.VOCABULARY * 192
    expected = folders.sample(Engine(folder, "nvfp4", quantize_head=True))
    assert same_rollouts(folders.sample(engine), expected)


@pytest.mark.parametrize("name", [TIED, pytest.param(UNTIED, marks=pytest.mark.exhaustive)])
def test_after_each_kind_of_sync_the_engine_equals_a_fresh_load(name):
    engine, policy = Engine(model(name), "fp8", quantize_head=True), model(name, seed=1)

    def assert_follows(target):
        policy.lm_head.weight.data[1:8].neg_()
        target.sync(policy)
        fresh = Engine(policy, "fp8", quantize_head=True)
        assert same_rollouts(folders.sample(engine), folders.sample(fresh))

    assert_follows(engine)
    with serving.served(engine) as url, lowroll.connect(url) as remote:
        for is_delta in (False, True):
            assert_follows(remote)
            assert remote.last_update.delta == is_delta


def test_generate_and_plan_take_the_flag(folder, command):
    shown = command("plan", folder, "--format=bf16", "--quantize-head", "--out=p.json").stdout
    assert "int8: LM head and embedding, quantized on request" in shown
    by_flag, by_file = (
        json.loads(command("generate", folder, "Hi", "--max-tokens=2", "--json", flag).stdout)
        for flag in ("--quantize-head", "--format=p.json")
    )
    assert by_flag == by_file
    assert by_flag["format"] == "bf16+int8_head"
    refusal = command("convert", folder, "out", "--format=p.json")
    assert (refusal.returncode, Path("out").exists()) == (2, False)
    assert "only for lowroll's own engine" in refusal.stderr


@pytest.mark.exhaustive
def test_a_run_trains_it_exactly_and_refuses_a_server_without_it(folder, train):
    settings = f"model='{folder}'", "rollout.format=int4", "rollout.activations=int8"
    settings += "rollout.quantize_head=true", "mismatch.handling=exact", "eval.every=0"
    assert [step["rollout_corr/kl"] for step in train(*settings)] == [0, 0]
    assert json.loads(Path("out/run.json").read_text())["config"]["rollout"]["quantize_head"]
    with serving.served(Engine(folder, "int4", activations="int8")) as url:
        refusal = train(*settings, f"rollout.url={url}", out="other", fails=True)
    assert "lowroll serve --quantize-head" in refusal


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": ["lm_head"]}, "'lm_head' keeps the LM head"),
        ({"target": "vllm"}, "only for lowroll's own engine"),
        ({"tensor_parallel": 2}, "only for lowroll's own engine"),
    ],
)
def test_what_contradicts_it_is_refused(folder, options, message):
    with pytest.raises(LowrollError, match=message):
        lowroll.plan(folder, quantize_head=True, **options)


def test_a_width_of_partial_groups_is_refused(saved):
    with pytest.raises(LowrollError, match="its width, 144, is not a multiple of 32"):
        Engine(saved(TIED), quantize_head=True)
