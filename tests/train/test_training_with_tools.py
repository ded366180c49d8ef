"""Tests of `lowroll train` with tools and environments, on a tiny model that often calls them."""

import json
import math
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import tool_user
import torch
from torch.testing import assert_close

import lowroll
from lowroll.train import episodes, run_folder

from serving import served
from training import checkpoint_tensors, read_lines, untimed

GAP = "training/rollout_probs_diff_max"
TOOLS = "task.tools=agent.py:add", "task.reward=agent.py:results"
FACTORY = "task.environment_factory=agent.py:Counter"
MORE_CODE = '''

SCHEMAS = [{"type": "function", "function": {"name": "shown", "parameters": {}}}]
BOTH = {"counter": Counter, "other": lambda: Other()}


class Other(Counter):
    def reset(self, prompt):
        self.total = len(prompt[0]["content"])
        return "Other."


class Game:
    """It ends after two turns, and in the row that starts at 1, fails if it begins with a 7."""

    def __init__(self, prompt, start):
        self.start, self.turns = start, []

    def step(self, message):
        self.turns.append(message)
        calls = self.turns[0].get("tool_calls")
        if self.start == 1 and calls and calls[0]["function"]["arguments"] == {"a": 7}:
            raise OSError("The sandbox is down")
        return [{"role": "user", "content": "Again."}] if len(self.turns) < 2 else None

    async def get_reward(self):
        return -len(json.dumps(self.turns))


class Broken(Game):
    def get_reward(self):
        return float("nan")


class Unscored:
    def reset(self, missing): ...


def undocumented(a): ...


def echo(prompt, text, answer):
    return {"score": 0, "prompt": prompt}
'''


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tool_user.save(tmp_path_factory.mktemp("tool_user"))


@pytest.fixture
def train(command, model, monkeypatch):
    """A function that trains into a folder, and returns the metrics or the error."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("agent.py").write_text(tool_user.CODE + MORE_CODE)
    rows = [{"prompt": f"Q{n}", "start": n, "environment": ["counter", "other"][n]} for n in (0, 1)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("run.toml").write_text(f"""
        model = '{model}'
        steps = 1
        samples = 100
        rollout = {{format = "int8_channel", prompts = 2, n = 4, max_tokens = 4, max_turns = 3}}
        lora = {{rank = 2, merge = false}}
        optimizer.lr = 1e-3
    """)

    def run(*overrides, out="out", fails=False, prompts=("task.prompts=rows.jsonl",)):
        result = command("train", "run.toml", *prompts, *overrides, "--out", out)
        assert result.returncode == 2 * fails, result.stderr
        run.stderr = result.stderr
        return result.stderr if fails else run_folder.read_metrics(Path(out))

    yield run
    sys.modules.pop("agent", None)


@pytest.fixture
def played(monkeypatch):
    """The rollouts of each call of `run_episodes`."""
    calls = []

    def record(*arguments, **options):
        calls.append(lowroll.run_episodes(*arguments, **options))
        return calls[-1]

    monkeypatch.setattr(episodes, "run_episodes", record)
    return calls


def samples_of(step=1, out="out"):
    return read_lines(f"{out}/samples/step-{step:06d}.jsonl")


def tool_results(sample):
    return [int(m["content"]) for m in sample["messages"] if m["role"] == "tool"]


def test_the_loss_is_a_mean_over_sampled_tokens_and_centering_finds_no_drift(train, played):
    (row,) = train(*TOOLS)
    counts = [int(rollout.mask.sum()) for rollout in played[0]]
    total = sum(s["advantage"] * count for s, count in zip(samples_of(), counts, strict=True))
    assert row["actor/pg_loss"] == pytest.approx(-total / sum(counts), rel=1e-4) != 0
    (centered,) = train(*TOOLS, "mismatch.handling=score_centering", out="centered")
    assert centered["actor/grad_norm"] == pytest.approx(row["actor/grad_norm"], rel=1e-4)


def test_tools_train_without_a_mismatch_and_only_sampled_tokens_count(train, played):
    before, row = train(*TOOLS, "task.eval_prompts=rows.jsonl", "grpo.overlong_buffer=2")
    assert row[GAP] == 0 < row["actor/grad_norm"]
    assert "val-core/prompts/reward/mean@1" in before.keys() & row.keys()
    _, rollouts, _ = played
    samples = samples_of()
    assert {result for sample in samples for result in tool_results(sample)} == {3, 9}
    for sample, rollout in zip(samples, rollouts, strict=True):
        assert sample["messages"] == rollout.messages
        assert sample["score"] == sum(tool_results(sample))
        longest = max(map(len, "".join(map(str, rollout.mask.int().tolist())).split("0")))
        assert sample["reward"] - sample["score"] == {3: -0.5, 4: -1}.get(longest, 0)
    turns = [m for sample in samples for m in sample["messages"] if m["role"] == "assistant"]
    assert row["episodes/turns/mean"] == len(turns) / 8 > 1
    assert row["tools/call_frequency"] == sum(len(m.get("tool_calls", ())) for m in turns) / 8
    assert row["response_length/mean"] <= 4 * row["episodes/turns/mean"]


def test_trls_environments_are_reset_reused_and_scored(train):
    first, _ = train(FACTORY, "task.reward=agent.py:doubled", "steps=2")
    assert sys.modules["agent"].Counter.built == 8
    for sample in samples_of(1) + samples_of(2):
        start = int(sample["prompt"][1])
        assert sample["messages"][0]["content"] == f"Q{start} Start at {start}."
        assert sample["extras"]["seen"] == sample["messages"]
        total = sample["extras"]["Counter"]
        assert total >= [start, *tool_results(sample)][-1]  # a last turn's results are not shown
        assert sample["score"] == 3 * total
    assert first["critic/score/mean"] == 3 * first["reward_extra/Counter/mean"] > 3


def test_rows_choose_their_environment_or_it_gives_the_prompts(train):
    train("task.environment_factory=agent.py:BOTH")
    seen = {(sample["messages"][0]["content"], *sample["extras"]) for sample in samples_of()}
    assert seen == {("Q0 Start at 0.", "Counter"), ("Q1Other.", "Other")}
    echo = "task.reward=agent.py:echo"
    train("task.environment_factory=agent.py:Other", echo, prompts=(), out="own")
    samples = samples_of(out="own")
    seen = {(sample["messages"][0]["content"], sample["extras"]["prompt"]) for sample in samples}
    assert seen == {("Other.", "Other.")}


def test_an_episode_whose_environment_fails_is_left_out_of_its_group(train, played, model):
    (row,) = train("task.environment=agent.py:Game", "task.tools=agent.py:SCHEMAS", "rollout.n=8")
    assert "The sandbox is down" in train.stderr
    assert lowroll.checkpoint.load_tokenizer(model).decode(played[0][0].prompt_ids[:6]) == "shown;"
    group = [sample for sample in samples_of() if sample["prompt"] == "Q1"]
    failed = [sample for sample in group if sample["finish_reason"] == "error"]
    assert 0 < len(failed) == 16 * row["episodes/error_ratio"] < 7
    assert {sample["advantage"] for sample in failed} == {0}  # though 0 is the best score
    assert sum(sample["advantage"] for sample in group) == pytest.approx(0, abs=1e-9)
    assert any(sample["advantage"] > 0 for sample in group)


def test_episodes_that_were_aborted_before_their_first_token_are_left_out(train, monkeypatch):
    def abort_five(*arguments, **options):  # all of the first group, and one of the second
        rollouts = lowroll.run_episodes(*arguments, **options)
        empty = {"token_ids": [], "logprobs": torch.empty(0), "mask": [], "finish_reason": "abort"}
        return [replace(each, **empty) for each in rollouts[:5]] + rollouts[5:]

    monkeypatch.setattr(episodes, "run_episodes", abort_five)
    (row,) = train(FACTORY, "grpo.mini_batches=2")
    assert "aborted 5 of the samples" in train.stderr
    assert row[GAP] == 0 < row["actor/grad_norm"]
    assert row["episodes/error_ratio"] == 5 / 8


def test_a_run_with_an_environment_resumes_to_the_same_bits(train):
    whole = train(FACTORY, "steps=2", out="whole")
    train(FACTORY)
    Path("agent.py").write_text(Path("agent.py").read_text() + "\n")
    assert untimed(train(FACTORY, "steps=2", "rollout.tool_timeout=100")) == untimed(whole)
    assert "agent.py has changed" in train.stderr
    assert_close(checkpoint_tensors("out"), checkpoint_tensors("whole"), rtol=0, atol=0)


def test_max_length_ends_an_episode(train, played):
    (row,) = train(FACTORY, "rollout.max_length=80")  # which has room for one tool's result
    assert 60 < max(len(each.prompt_ids + each.token_ids) for each in played[0]) <= 80
    assert row["episodes/max_turns_ratio"] == 0


def test_score_centering_has_the_top_logprobs_of_every_turn(train, played):
    (row,) = train(FACTORY, "mismatch.handling=score_centering", "mismatch.top_logprobs=3")
    assert 0 < row["actor/grad_norm"] < math.inf
    assert all(each.top_logprobs.isfinite().all(1).equal(each.mask) for each in played[0])


@pytest.mark.exhaustive
def test_a_server_plays_the_same_episodes_and_may_sample_ahead(train, model):
    train(FACTORY, "steps=2")
    with served(lowroll.Engine(model, "int8_channel")) as url:
        train(FACTORY, "steps=2", f"rollout.url={url}", out="served")
        assert samples_of(2, "served") == samples_of(2)
        rows = train(FACTORY, "steps=3", f"rollout.url={url}", "rollout.staleness=1", out="ahead")
        assert [row["episodes/error_ratio"] for row in rows] == [0, 0, 0]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("task.tools=agent.py:add", "needs a task.reward"),
        ("task.reward=agent.py:results", "rollout.max_turns needs task.tools"),
        (f"{FACTORY} task.raw=true", "neither task.raw"),
        (f"{FACTORY} task.environment=agent.py:Game", "either task.environment or"),
        (
            f"{FACTORY} task.tools=agent.py:absent",
            "'agent.py:absent' as task.tools (AttributeError",
        ),
        (f"{FACTORY} task.tools=agent.py:undocumented", "undocumented needs type hints"),
        (f"{FACTORY} task.tools=agent.py:SCHEMAS", "is a schema"),
        (f"{FACTORY} task.tools=agent.py:add", "Several tools are named add"),
        (f"{FACTORY} rollout.max_length=20", "exceed the max_length of 20"),
        ("task.environment=agent.py:Counter", "as task.environment_factory"),
        ("task.environment=agent.py:SCHEMAS", "neither a class nor a function"),
        ("task.environment_factory=agent.py:Game", "step(message) as task.environment."),
        ("task.environment_factory=agent.py:Unscored", "Nothing scores these episodes"),
    ],
)
def test_a_task_that_cannot_work_is_refused_before_anything_is_written(train, settings, cause):
    assert cause in train(*settings.split(), fails=True)
    assert not Path("out").exists()


def test_a_row_must_have_what_its_environment_takes(train):
    Path("rows.jsonl").write_text('{"prompt": "Q", "start": 1, "environment": "third"}')
    message = train("task.environment_factory=agent.py:BOTH", fails=True)
    assert "line 1: the column 'environment' must name one of 'counter', 'other'" in message
    Path("rows.jsonl").write_text('{"prompt": "Q", "begin": 1}')
    assert "reset needs 'start'" in train(FACTORY, fails=True)


def test_a_step_whose_episodes_all_fail_stops_the_run_with_the_cause(train):
    message = train("task.environment=agent.py:Broken", "rollout.prompts=1", fails=True)
    assert "All 4 samples of step 1 ended with an error" in message
    assert "finite number, not nan" in message
