"""The results are the same whatever modes the calling program has put torch in."""

import copy
import pickle
from contextlib import contextmanager
from functools import cache, partial

import pytest
import torch

import lowroll
from lowroll import Engine, LowrollError, make_exact, score
from lowroll.policy.trainer_model import checkpoint_activations

import families
import tiny
from checks import assert_exact, gradients, same_bits, same_rollouts
from serving import served

PROMPTS = [[3, 10, 17, 24, 31], [5, 6, 7]]
STATIC = {"activations": "static", "kv_format": "fp8", "calibration": PROMPTS}


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


@contextmanager
def all_at_once():
    with (
        torch.inference_mode(),
        torch.autocast("cpu"),
        default_dtype(torch.float64),
        torch.device("meta"),
    ):
        yield


# The meta device stands in for a GPU: a tensor that lands there has no values.
MODES = {
    "inference_mode": torch.inference_mode,
    "no_grad": torch.no_grad,
    "autocast": partial(torch.autocast, "cpu", torch.bfloat16),
    "bfloat16": partial(default_dtype, torch.bfloat16),
    "float64": partial(default_dtype, torch.float64),
    "with device": partial(torch.device, "meta"),
    "set device": partial(default_device, "meta"),
}
CASES = [("granitemoe", mode) for mode in MODES]
CASES += [pytest.param(name, "all", marks=pytest.mark.exhaustive) for name in families.SETTINGS]


@pytest.fixture(params=MODES)
def mode(request):
    return MODES.get(request.param, all_at_once)


def sample(engine):
    return engine.generate(PROMPTS, n=2, max_tokens=3, top_k=40, top_p=0.9, ignore_eos=True)


@cache
def outside_any_mode(name):
    """Return two models, and what they give in no mode: a plan, rollouts and gradients."""
    first, second = (families.model(name, seed) for seed in (0, 1))
    engine = Engine(first, "nvfp4", **STATIC)
    before = sample(engine)
    found = gradients(make_exact(copy.deepcopy(first), engine), before)
    engine.sync(second)
    return first, second, engine.plan, before, sample(engine), found


@pytest.mark.parametrize(("name", "mode"), CASES, indirect=["mode"])
def test_an_engine_is_built_run_and_synced_in_a_mode_and_out_of_it(name, mode):
    first, second, plan, before, after, _ = outside_any_mode(name)
    with mode():
        assert lowroll.plan(first, "nvfp4", activations="static") == plan
        engine = Engine(first, "nvfp4", **STATIC)
        assert same_rollouts(sample(engine), before)
        engine.sync(second)
        assert same_rollouts(sample(engine), after)
    for model, rollouts in ((first, before), (second, after)):  # both reuse memory from the mode
        engine.sync(model)
        assert same_rollouts(sample(engine), rollouts)


@pytest.mark.parametrize(("name", "mode"), CASES, indirect=["mode"])
def test_an_exact_policy_scores_in_a_mode_and_then_learns(name, mode):
    first, _, _, before, _, expected = outside_any_mode(name)
    policy = copy.deepcopy(first)
    engine = Engine(first, "nvfp4", **STATIC)
    checkpoint_activations(policy)
    weights = torch.arange(3 * len(before)).cos()
    with mode():
        scores = score(make_exact(policy, engine), before)
        assert all(map(same_bits, scores, (rollout.logprobs for rollout in before)))
        assert scores[0].requires_grad == torch.is_grad_enabled()
    logprobs = torch.cat(scores if scores[0].requires_grad else score(policy, before))
    with mode():
        logprobs.backward(weights)
    assert all(same_bits(policy.get_parameter(key).grad, expected[key]) for key in expected)


def test_tensors_are_quantized_and_routed_in_a_mode(mode):
    x = torch.randn(70, 160)
    routing = lowroll.Routing(top_k=3, renormalize=True)

    def results():
        each = [lowroll.quantize(x, format) for format in ("fp8_block", "nvfp4", "mxfp4_mse")]
        parts = [part for q in each for part in (q.codes, q.scale, q.dequantize())]
        return [*parts, *lowroll.route(x, routing)]

    with mode():
        found = results()
    assert all(map(same_bits, found, results()))


@pytest.mark.filterwarnings("ignore:Do not load this checkpoint")
def test_a_checkpoint_is_converted_and_loaded_in_a_mode(saved, mode, tmp_path):
    def convert(name):
        lowroll.convert(saved("granitemoe"), tmp_path / name, "fp8_channel")
        files = {path.name: path.read_bytes() for path in (tmp_path / name).glob("*.safetensors")}
        return files, sample(Engine(tmp_path / name))

    with mode():
        files, rollouts = convert("within")
    expected_files, expected = convert("without")
    assert files == expected_files != {}
    assert same_rollouts(rollouts, expected)


def test_a_policy_that_was_loaded_in_inference_mode_is_exact_as_it_changes():
    with torch.inference_mode():
        policy = make_exact(tiny.model("granitemoe"))
        policy.model.norm.weight.mul_(2)
    assert_exact(policy, sample(Engine(policy, "fp8_block")))


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_an_engine_says_what_to_do_in_place_of_copying_it(duplicate):
    engine = Engine(tiny.model("granitemoe"), "fp8_block")
    with pytest.raises(LowrollError, match="In another process, build one") as refusal:
        duplicate(engine)
    assert isinstance(refusal.value, TypeError)
    assert same_rollouts(sample(copy.copy(engine)), sample(engine))


def test_an_exact_policy_says_what_to_save(tmp_path):
    policy = make_exact(tiny.model("granitemoe"))
    with pytest.raises(LowrollError, match=r"Save its state_dict\(\)"):
        torch.save(policy, tmp_path / "policy.pt")
    for other in (copy.copy(policy), copy.deepcopy(policy)):
        assert_exact(other, sample(Engine(policy, "fp8_block")))


def test_warnings_point_at_the_callers_line(saved, tmp_path):
    with pytest.warns(UserWarning, match="FP8 KV cache|Do not load") as caught:  # noqa: PT031
        Engine(saved("granitemoe"), kv_format="fp8")
        lowroll.convert(saved("granitemoe"), tmp_path / "out", "fp8_channel")
    assert [warning.filename for warning in caught] == [__file__] * 2


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
@pytest.mark.parametrize("kind", ["server", "folder"])
def test_a_connection_says_to_connect_again(saved, kind, duplicate, tmp_path):
    engine = Engine(saved("granitemoe"))
    with served(engine) if kind == "server" else engine.watch(tmp_path) as url:
        connection = lowroll.connect(url if kind == "server" else tmp_path)
        with pytest.raises(LowrollError, match=r"Call lowroll\.connect"):
            duplicate(connection)
        assert copy.copy(connection).sync(tiny.model("granitemoe")) == 1


def test_an_hf_policy_is_scored_and_corrected_on_any_default_device_and_dtype():
    policy = tiny.model("granitemoe")
    rollouts = sample(Engine(policy, "fp8_block"))

    def results():
        logprobs = score(policy, rollouts, replay=True)
        weights, _, metrics = lowroll.correct(
            logprobs, [rollout.logprobs for rollout in rollouts], rollout_is="token"
        )
        return torch.cat([*logprobs, *weights]).tolist(), metrics

    with default_dtype(torch.float64), torch.device("meta"):
        found = results()
    assert found == results()
