"""Tests of what a reward sees of an episode."""

import pickle
import threading

import pytest

from lowroll.rewards.binding import ENVIRONMENT, MESSAGES, bind
from lowroll.rewards.forms import EpisodeInput, RewardInput, RewardSignature
from lowroll.rewards.snapshot import MAX_ATTRIBUTE_BYTES, Snapshot

OPENING = [{"role": "user", "content": "Why? Look."}]
REPLIES = [{"role": role, "content": role} for role in ("assistant", "tool", "assistant")]
WHOLE = OPENING + REPLIES
SAMPLE = RewardInput(
    "Why?", "So.", [7], {"messages": "a column"}, episode=EpisodeInput(OPENING, REPLIES, "All.", 5)
)


@pytest.mark.parametrize(
    ("signature", "values"),
    [
        ("prompt, text, answer", ["Why?", "So.", None]),
        ("p, t, a, messages, environment", ["Why?", "So.", None, WHOLE, 5]),
        ("prompt, text, messages", ["Why?", "So.", WHOLE]),
        ("messages", [WHOLE]),
        ("environment, text", [5, "So."]),
        ("solution_str, extra_info", ["All.", {"num_turns": 4, "rollout_reward_scores": {}}]),
        ("solution_str, messages", ["All.", WHOLE]),
        ("solution_strs, messages", [["All."], [WHOLE]]),
        ("prompts, completions, environments", [[OPENING], [REPLIES], [5]]),
    ],
)
def test_each_form_sees_the_episode_as_its_own_trainer_shows_it(signature, values):
    function = eval(f"lambda {signature}: list(locals().values())")
    columns = ["messages", MESSAGES, ENVIRONMENT]
    binding = bind("f", RewardSignature.from_callable(function), columns, None)
    (call,) = binding.make_calls([SAMPLE], 0, 1)
    assert function(*call.args, **call.kwargs) == values


class Slotted:
    __slots__ = ("__dict__", "total")

    @property
    def doubled(self):
        return 2 * self.total


def test_a_snapshot_fails_only_where_an_attribute_could_not_be_copied():
    original = Slotted()
    original.total, original.lock, original.big = 4, threading.Lock(), bytes(MAX_ATTRIBUTE_BYTES)
    copy = pickle.loads(pickle.dumps(Snapshot(original)))
    assert copy.doubled == 8
    for name, use in (("lock", lambda lock: lock.acquire), ("big", bool), ("big", list)):
        with pytest.raises(TypeError, match=f"'{name}' cannot be pickled.*get_reward"):
            use(getattr(copy, name))


def test_a_snapshot_of_a_local_class_keeps_the_attributes():
    class Local:
        def __init__(self):
            self.reward = 0.5

    assert pickle.loads(pickle.dumps(Snapshot(Local()))).reward == 0.5
