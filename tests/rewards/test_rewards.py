"""Reward functions in lowroll's, verl's and TRL's forms, as their users write them."""

import json
import signal
import subprocess
import sys
import textwrap
import warnings
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow
import pytest
from pyarrow import parquet

from lowroll import LowrollError
from lowroll.rewards.binding import ANSWER, bind
from lowroll.rewards.forms import RewardInput, RewardSignature
from lowroll.rewards.scoring import CustomReward, collect_metrics

from serving import eventually
from training import read_lines

CHAT = [{"role": "user", "content": "Why?"}]
ROW = {
    "data_source": "sums",
    "ground_truth": "42",
    "answer": "42",
    "extra_info": {"index": 3},
    "level": 5,
    "method": "a column",
}
EXTRA_INFO = {"index": 3, "num_turns": 2, "rollout_reward_scores": {}}


def arguments_of(signature, answer_column="gold", row=ROW):
    """Return what a function with this signature is given for one sample."""
    function = eval(f"lambda {signature}: locals()")
    binding = bind("f", RewardSignature.from_callable(function), list(row), answer_column)
    values = row | ({ANSWER: "42"} if answer_column else {})
    (call,) = binding.make_calls([RewardInput(CHAT, "So.", [7, 8], values)], 3, 10)
    return function(*call.args, **call.kwargs, **dict.fromkeys(call.loggers, print))


@pytest.mark.parametrize(
    ("signature", "values"),
    [
        ("prompt, text, answer", [CHAT, "So.", "42"]),
        ("question, completion, gold", [CHAT, "So.", "42"]),
        ("question, answer, ground_truth", [CHAT, "So.", "42"]),
        ("p, t, a, /", [CHAT, "So.", "42"]),
        ("p, solution_str, ground_truth", [CHAT, "So.", "42"]),
        ("*args, **kwargs", [(CHAT, "So.", "42"), {}]),
        ("text, prompt, answer", ["So.", CHAT, "42"]),
        ("text, answer, level", ["So.", "42", 5]),
        ("*, answer, prompt, text", ["42", CHAT, "So."]),
        ("prompt, text, answer, level, method='mine'", [CHAT, "So.", "42", 5, "mine"]),
        ("prompt, text, answer, level=None, other=None", [CHAT, "So.", "42", 5, None]),
        (
            "data_source, solution_str, ground_truth, extra_info=None",
            ["sums", "So.", "42", EXTRA_INFO],
        ),
        ("solution_str, ground_truth, method='strict', score=1.0", ["So.", "42", "strict", 1]),
        ("solution_str, extra_info={}, *, level", ["So.", EXTRA_INFO, 5]),
        (
            "data_sources, solution_strs, ground_truths, extra_infos",
            [["sums"], ["So."], ["42"], [EXTRA_INFO]],
        ),
        (
            "prompts, completions, completion_ids, level, extra_info",
            [[CHAT], [[{"role": "assistant", "content": "So."}]], [[7, 8]], [5], [{"index": 3}]],
        ),
    ],
)
def test_arguments_are_bound_by_name(signature, values):
    assert list(arguments_of(signature).values()) == values


@pytest.mark.parametrize("named", ["prompt, text, answer", "solution_str", "completions"])
def test_every_other_column_is_available(named):
    rest = arguments_of(f"{named}, **rest")["rest"]
    assert rest["level"] == ([5] if named == "completions" else 5)


@pytest.mark.parametrize(
    "signature",
    [
        "text, answer, ground_truth",
        "text, answer, gold",
        "text, completion, answer",
        "completion, test_cases, continuous=False",
    ],
)
def test_names_that_are_in_doubt_go_by_position_with_a_warning(signature):
    with pytest.warns(UserWarning, match="by position, so its '.*' is the prompt"):
        assert list(arguments_of(signature, row=ROW | {"gold": 1}).values()) == [CHAT, "So.", "42"]


def test_trl_is_told_the_step():
    state = arguments_of("completions, trainer_state")["trainer_state"]
    assert (state.global_step, state.max_steps) == (3, 10)


def test_the_third_parameter_is_the_answer_if_there_is_one_and_else_its_column():
    assert arguments_of("prompt, text, level", answer_column=None)["level"] == 5
    with pytest.warns(UserWarning, match="given the answer, and not the column 'level'"):
        assert arguments_of("prompt, text, level")["level"] == "42"
    with pytest.warns(UserWarning, match="given None for its answer"):
        assert arguments_of("prompt, text, answer", answer_column=None)["answer"] is None
    with pytest.warns(UserWarning, match="given None for its answer"):
        arguments_of("text, answer", answer_column=None, row={"ground_truth": 1})
    with warnings.catch_warnings(action="error"):
        assert arguments_of("prompt, text, level", answer_column="level")["level"] == "42"


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("text", "it takes (text)"),
        ("a, b", "it takes (a, b)"),
        ("**kwargs", "it takes ()"),
        ("prompt, text, answer, levle", "needs 'levle'"),
        ("completions, levle, **kwargs", "Did you mean 'level'"),
        ("solution_str, ground_truth", "no column reward_model.ground_truth"),
    ],
)
def test_a_signature_that_fits_no_form_is_refused(signature, message):
    with pytest.raises(LowrollError, match=r"function of \(prompt, text, answer\)") as caught:
        arguments_of(signature, answer_column=None, row={"level": 5})
    assert message in str(caught.value)


@pytest.fixture
def load_reward(tmp_path, monkeypatch):
    """A function that loads rewards from source code, and returns a scorer of texts."""
    monkeypatch.chdir(tmp_path)
    loaded = []

    def load(source, names=("f",), **options):
        Path("mine.py").write_text(textwrap.dedent(source))
        loaded.append(rewards := CustomReward([f"mine.py:{name}" for name in names], **options))
        rewards.bind([], answer_column=None)
        return lambda *texts: rewards.score([RewardInput("Why?", text, [1], {}) for text in texts])

    yield load
    for rewards in loaded:
        rewards.close()


def values(scores):
    return [score.value for score in scores]


def test_several_rewards_add_up_with_their_weights_and_keep_their_keys(load_reward):
    source = """
        import numpy
        def f(completions, log_metric, log_extra, **kwargs):
            log_metric("batch", len(completions))
            log_extra("first", [text[0] for text in completions])
            return [None if text == "b" else numpy.float32(len(text)) for text in completions]
        def g(solution_str, bonus):
            return {"score": numpy.array([bonus]), "acc": numpy.True_}
        def make(bonus, a=1, b=2, c=3):
            return lambda completions, **kwargs: numpy.full(len(completions), bonus)
    """
    score = load_reward(source, ["f", "g", "make"], weights=[1, 10, 100], options={"bonus": 2})
    first, second = score("aaa", "b")
    assert (first.value, second.value) == (223, 220)
    assert first.extras == {"f": 3, "f/batch": 2, "f/first": "a", "g": 2, "g/acc": True, "make": 2}


def test_a_function_called_reward_is_not_hidden_by_the_total(load_reward):
    source = """
        def reward(prompt, text, answer):
            return 1
        def bonus(prompt, text, answer):
            return 2
    """
    metrics = collect_metrics(load_reward(source, ["reward", "bonus"])("a"))
    by_function = {name.rpartition("/")[2]: values for name, values in metrics.items()}
    assert by_function == {"reward": [3], "mine.py:reward": [1], "bonus": [2]}


def test_calls_run_side_by_side(load_reward):
    """No call returns before all have begun, and the first waits until there are more workers."""
    source = """
        import asyncio, pathlib, time
        def f(prompt, text, answer):
            pathlib.Path(f"begun-{text}").touch()
            while len(list(pathlib.Path().glob("begun-*"))) < 3:
                time.sleep(0.01)
            return int(text)
        everyone = asyncio.Barrier(40)
        async def g(prompt, text, answer):
            await everyone.wait()
            return int(text)
    """
    assert values(load_reward(source, timeout=60)("0", "1", "2")) == [0, 1, 2]
    assert values(load_reward(source, ["g"], timeout=60)(*map(str, range(40)))) == list(range(40))


SLOW = """
    import asyncio, pathlib, re, subprocess, sys
    def f(prompt, text, answer):
        if text == "slow":
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            pathlib.Path("child").write_text(str(child.pid))
            re.match("(a*)*b", "a" * 99)  # which never gives up the GIL
        return 1
    async def g(prompt, text, answer):
        await asyncio.sleep(600 * (text == "slow"))
        return 1
"""


def test_a_slow_call_is_an_error_and_leaves_no_process(load_reward):
    with pytest.raises(
        LowrollError, match=r"'mine\.py:f' took more than 1 s.*'slow'.*reward_timeout"
    ):
        load_reward(SLOW, timeout=1, workers=1)("quick", "slow")
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int(Path("child").read_text()))
        eventually(lambda: child.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("name", ["f", "g"])
def test_a_slow_call_can_score_something_instead(load_reward, name):
    score = load_reward(SLOW, [name], timeout=1, on_timeout=-1, workers=1)
    with pytest.warns(UserWarning, match="so samples score -1"):
        scores = score("quick", "slow", "quick")
    assert [(s.value, s.extras["timed_out"]) for s in scores] == [(1, 0), (-1, 1), (1, 0)]


def test_a_reward_may_print_read_and_use_signals_processes_and_a_loop_of_its_own(
    load_reward, capfd
):
    source = """
        import asyncio, multiprocessing, os, signal, sys
        if not multiprocessing.parent_process():
            print("importing")
        def one(text):
            return 1
        def f(prompt, text, answer):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.map(one, [text]) == [1]
            os.write(1, b"scoring")
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            return asyncio.run(asyncio.sleep(0, 1 + len(sys.stdin.read())))
    """
    assert values(load_reward(source)("a")) == [1]
    assert capfd.readouterr() == ("", "importing\nscoring")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "def f(p, t, a): __import__('os')._exit(3)",
            "exited with status 3, for the prompt 'Why?'",
        ),
        ("def f(p, t, a): __import__('os').abort()", "was killed by signal 6"),
        ("async def f(p, t, a): exit(0)", "called sys.exit(0)"),
        ("async def f(p, t, a): raise TimeoutError('mine')", "raised TimeoutError at mine.py"),
        ("raise SystemExit", "Cannot use 'mine.py:f' as the reward (SystemExit"),
        ("def f(p, t, a): pass", "finite number, not None"),
        ("def f(p, t, a): return {'acc': 1}", "without the key 'score'"),
        ("def f(completions): return 1", "a list with a score for each sample, not 1"),
        ("def f(completions): return [1]", "a list with a score for each sample, not [1]"),
    ],
)
def test_a_failure_names_the_reward(load_reward, source, message):
    with pytest.raises(LowrollError, match=r"'mine\.py:f'") as caught:
        load_reward(source)("a", "b")
    assert message in str(caught.value)


def test_a_class_makes_the_reward(load_reward):
    source = """
        class f:
            def __init__(self, a=1, b=2, c=3):
                self.a = a
            def __call__(self, prompt, text, answer):
                return self.a
    """
    assert values(load_reward(source)("a")) == [1]


def test_a_busy_worker_ends_when_its_parent_is_killed(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os, time\ndef f(p, t, a):\n  print(os.getpid(), flush=True); time.sleep(600)"
    )
    parent = """
import os, pickle, subprocess, sys
from lowroll.rewards.forms import Call
command = [sys.executable, "-m", "lowroll.rewards.worker", str(os.getpid())]
worker = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
for request in ((sys.path, "mine.py:f", {}, 600), [Call((1, 2, 3))]):
    pickle.dump(request, worker.stdin)
worker.stdin.flush()
worker.wait()
"""
    command = [sys.executable, "-c", parent]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        worker = psutil.Process(int(process.stderr.readline()))
        process.send_signal(signal.SIGKILL)
    with suppress(psutil.NoSuchProcess):
        eventually(lambda: worker.status() == psutil.STATUS_ZOMBIE)


def test_an_option_that_no_reward_takes_is_refused(tmp_path):
    (tmp_path / "mine.py").write_text("def f(prompt, text, answer, method=1): return 1")
    with pytest.raises(LowrollError, match="'methd', which no reward takes"):
        CustomReward([f"{tmp_path}/mine.py:f"], options={"methd": 2})


VERL = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return float(ground_truth == str(42 + extra_info["index"]) and isinstance(solution_str, str))

def with_keys(data_source, solution_str, ground_truth, extra_info=None):
    right = data_source == "even"
    return {"score": 2 * right + len(solution_str) % 2, "acc": right, "n": 7, "pred": solution_str}

def batch(prompts, completions, ability, **kwargs):
    assert prompts[0][0]["role"] == "user" and ability == ["math"] * len(prompts)
    return [len(completion[0]["content"]) for completion in completions]

def answered(prompt, text, answer):
    return answer == str(42 + int(prompt[0]["content"][-1]))

def exits(prompt, text, answer):
    __import__("sys").exit()
"""


@pytest.fixture
def train_on_verl(train):
    """A function that trains for a step on a file in verl's layout, with the reward named."""
    rows = [
        {
            "data_source": "odd" if index % 2 else "even",
            "prompt": [{"role": "user", "content": f"Add 42 and {index}"}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": str(42 + index)},
            "extra_info": {"split": "train", "index": index},
        }
        for index in range(4)
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), "train.parquet")
    Path("verl.py").write_text(VERL)
    settings = Path("run.toml").read_text().replace("prompts.csv", "train.parquet")
    Path("run.toml").write_text(settings.replace('task.answer_column = "gold"', ""))
    return lambda name, *more, **k: train("steps=1", f"task.reward=verl.py:{name}", *more, **k)


def test_verls_data_and_reward_work_unchanged(train_on_verl):
    assert train_on_verl("compute_score")[-1]["critic/score/mean"] == 1


def test_a_nested_column_is_the_answer(train_on_verl):
    named = "task.answer_column=reward_model.ground_truth"
    assert train_on_verl("answered", named)[-1]["critic/score/mean"] == 1
    misspelt = train_on_verl("answered", named[:-1], out="other", fails=True)
    assert "Did you mean 'reward_model.ground_truth'" in misspelt


def test_a_dictionary_of_scores_is_logged_for_each_data_source(train_on_verl):
    row = train_on_verl("with_keys")[-1]
    assert row["critic/score/odd/mean"] <= 1 < 2 <= row["critic/score/even/mean"]
    assert [row[f"reward_extra/{s}acc/mean"] for s in ("", "even/", "odd/")] == [0.5, 1, 0]
    assert [row[f"val-core/{s}/acc/mean@1"] for s in ("prompts", "even", "odd")] == [0.5, 1, 0]
    assert row["val-aux/even/n/mean@1"] == 7
    samples = read_lines("out/samples/step-000001.jsonl")
    assert sorted(s["where"][-5:] for s in samples) == [f"row {n // 2}" for n in range(2, 10)]
    for sample in samples:
        assert sample["extras"]["pred"] == sample["text"]
        assert sample["score"] == 2 * (sample["data_source"] == "even") + len(sample["text"]) % 2


def test_a_reward_in_trls_form_trains(train_on_verl):
    row = train_on_verl("batch", "samples=99")[-1]
    lengths = [len(sample["text"]) for sample in read_lines("out/samples/step-000001.jsonl")]
    assert row["critic/score/mean"] == sum(lengths) / 16
    assert row["actor/grad_norm"] > 0


def test_a_reward_that_exits_is_an_error_that_names_it(train_on_verl):
    assert "The reward 'verl.py:exits' called sys.exit(None) at verl.py" in train_on_verl(
        "exits", fails=True
    )


def test_eval_takes_the_same_prompts_and_reward(train_on_verl, command, saved, monkeypatch):
    held_out = train_on_verl("with_keys", "rollout.format=fp8")[0]
    arguments = ["eval", saved("granitemoe"), "--prompts", "train.parquet", "--max-tokens", 5]
    arguments += ["--format", "fp8", "--format", "bf16", "--reward"]
    first, second = json.loads(command(*arguments, "verl.py:with_keys", "--json").stdout)["results"]
    assert first["scores"]["reward"]["value"] == held_out["val-core/prompts/reward/mean@1"]
    error = held_out["val-aux/prompts/reward/stderr@1"]
    assert first["scores"]["reward"]["stderr"] == pytest.approx(error)
    even = second["data_sources"]["even"]
    assert (even["questions"], even["scores"]["acc"]["value"]) == (2, 1)
    assert even["scores"]["acc"]["difference"]["value"] == 0

    monkeypatch.setattr(
        "lowroll.analysis.evaluation.evaluator.Engine", lambda *a, **k: pytest.fail("asked again")
    )
    lines = command(*arguments, "verl.py:compute_score").stdout.splitlines()
    expected = "odd reward bf16 1.000 ± 0.000 +0.000 ± 0.000 (0 gained, 0 lost)"
    assert expected in [" ".join(line.split()) for line in lines]
