import pytest
import torch
from safetensors.torch import load_file

from lowroll import Engine, LowrollError

import tiny
from support import same_rollouts

DOWN = "model.layers.0.mlp.experts.down_proj"


def sample(engine):
    """The prompt fills two pages, so a second call finds them cached."""
    return engine.generate([list(range(40))], n=2, max_tokens=6)


@pytest.fixture
def engine(saved):
    return Engine(saved("qwen3_moe"), "fp8")


@pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_moe"])
@pytest.mark.parametrize("seed", [0, 1], ids=["unchanged", "changed"])
def test_a_sync_equals_a_fresh_load(saved, model_type, seed):
    engine, policy = Engine(saved(model_type), "fp8"), tiny.model(model_type, seed)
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
    ("spoil", "message"),
    [
        (lambda t: t.update({DOWN: t[DOWN].mT}), f"{DOWN} has the shape"),
        (lambda t: t.pop(DOWN), r"missing: model.layers.0.mlp.experts.0.down_proj.weight"),
        (lambda t: t[DOWN][4, 1, 2].fill_(torch.inf), rf"inf in {DOWN} at \[4, 1, 2\]"),
        (lambda t: t.update({"model.nrom.weight": torch.ones(1)}), "Did you mean 'model.norm"),
        (lambda t: t.update({DOWN: t[DOWN].to(torch.float8_e4m3fn)}), "not torch.float8"),
    ],
)
def test_a_bad_update_changes_nothing(engine, spoil, message):
    before, tensors = sample(engine), tiny.model("qwen3_moe", seed=1).state_dict()
    spoil(tensors)
    with pytest.raises(LowrollError, match=message):
        engine.sync(tensors.items())
    assert engine.version == 0
    assert same_rollouts(sample(engine), before)
