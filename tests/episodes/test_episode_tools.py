"""Tools and environments, as a model that follows a script meets them."""

import asyncio
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from dialogues import Echo, Parrot, call, chats
from hypothesis import given, settings
from hypothesis import strategies as st

from lowroll import LowrollError, run_episodes
from lowroll.conversation import Conversation
from lowroll.episodes import PerEpisode, Setup
from lowroll.rollout import turn_spans

import tiny
from serving import eventually

PARROT = Parrot()
TOKENIZER = PARROT.tokenizer


def play(*scripts, engine=PARROT, **options):
    return run_episodes(engine, chats(*scripts), **{"tokenizer": TOKENIZER, **options})


def said(rollout, role):
    return [message["content"] for message in rollout.messages if message["role"] == role]


def add(a: int, b: int = 0) -> int:
    """Add two numbers.

    Args:
        a: the first.
        b: the second.
    """
    return a + b


async def halve(x: float) -> dict:
    """Halve a number.

    Args:
        x: the number.
    """
    await asyncio.sleep(0)
    return {"half": x / 2}


def tool_that(action):
    """Wrap a plain or an async function as the tool `act`."""

    def act() -> str:
        """Do it."""
        return action()

    return act


def environment_that(step):
    return lambda prompt: type("Environment", (), {"step": staticmethod(step)})()


def raising(error):
    def fail(*arguments):
        raise error

    return fail


async def exit_async(*arguments):
    sys.exit(3)


@pytest.fixture
def hang():
    """A function that does not return while the test runs."""
    released = threading.Event()
    yield lambda *arguments: released.wait()
    released.set()


def test_tools_answer_until_a_turn_calls_none():
    turns = [call("add", a=1, b=2) + call("halve", x=3), "Then " + call("add", a=5), "It is 5."]
    (episode,) = play("|".join(turns), tools=[add, halve])
    assert said(episode, "tool") == ["3", '{"half": 1.5}', "5"]
    assert episode.finish_reason == "stop"
    assert episode.messages[-1] == {"role": "assistant", "content": "It is 5."}
    sampled = [episode.token_ids[span.start : span.stop] for span in turn_spans(episode)]
    assert TOKENIZER.batch_decode(sampled) == [turn + "<|end|>" for turn in turns]
    assert episode.logprobs.tolist() == [-1.0 * each for each in episode.mask.tolist()]


@pytest.mark.parametrize(
    ("turn", "told"),
    [
        (call("subtract", a=1), "There is no tool 'subtract'. Use add, halve."),
        (call("__import__('os').abort()"), "There is no tool"),
        (call("add"), "missing a required argument: 'a'"),
        (call("add", a=1, c=2), "unexpected keyword argument 'c'"),
        (call("add", a="x", b="y"), "a must be of type integer"),
        (call("halve", x=None), "x must be of type number"),
        (call("halve", x=10**400), "halve raised OverflowError"),
        ('<tool_call>\n{"name": "add", "argu\n</tool_call>', ""),
        (call("add", a=1) * 129, "at most 128 calls"),
    ],
    ids=lambda value: value[:45],
)
def test_the_model_is_told_of_a_bad_call_and_goes_on(turn, told):
    (episode,) = play(f"{turn}|{call('add', a=7)}", tools=[add, halve], max_tokens=10**4)
    error, result = said(episode, "tool")
    assert error.startswith("Error: ")
    assert told in error
    assert (result, episode.finish_reason) == ("7", "stop")


def test_lists_and_choices_are_checked():
    def order(items: list[int], how: Literal["up", "down"] | None = None) -> list:
        """Sort numbers.

        Args:
            items: the numbers.
            how: the direction.
        """
        return sorted(items, reverse=how == "down")

    arguments = [("21", "up"), ([1, 2], "desc"), ([1, 2], "down"), ([2, 1], None)]
    turn = "".join(call("order", items=items, how=how) for items, how in arguments)
    (episode,) = play(turn, tools=[order], max_tokens=999)
    assert said(episode, "tool") == [
        "Error: Wrong arguments for order: items must be of type array.",
        'Error: Wrong arguments for order: how must be one of ["up", "down"].',
        "[2, 1]",
        "[1, 2]",
    ]


@pytest.mark.parametrize(
    ("action", "told"),
    [
        (raising(KeyError("k")), "Error: act raised KeyError: 'k'."),
        (raising(ValueError("x" * 10**6)), "Error: act raised ValueError: " + "x" * 300 + "."),
        (raising(KeyboardInterrupt()), "Error: act raised KeyboardInterrupt."),
        (exit_async, "Error: act raised SystemExit: 3."),
        (lambda: "a\ud800", "a\\ud800"),
        (lambda: None, "None"),
        (
            lambda: "x" * 10**7,
            "x" * 50 + "\nError: The output has 10,000,000 characters, and only the first 50 "
            "are shown.",
        ),
    ],
    ids=["raises", "at length", "interrupt", "exits", "surrogate", "nothing", "floods"],
)
def test_the_model_is_told_what_a_tool_did(action, told):
    script = f"{call('act')}|{call('halve', x=1)}"
    (episode,) = play(script, tools=[tool_that(action), halve], max_tool_output=50)
    assert said(episode, "tool") == [told, '{"half": 0.5}']


def test_a_hung_tool_times_out_and_the_next_call_runs(hang):
    script = f"{call('act')}|{call('add', a=7)}"
    threads = set(threading.enumerate())
    (episode,) = play(script, tools=[tool_that(hang), add], timeout=0.5)
    assert all(thread.daemon for thread in set(threading.enumerate()) - threads)
    assert said(episode, "tool") == ["Error: act did not return within 0.5 s.", "7"]


def test_a_hung_async_tool_is_cancelled():
    cancelled = threading.Event()

    async def wait_forever():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    (episode,) = play(call("act"), tools=[tool_that(wait_forever)], timeout=0.3)
    assert "did not return" in said(episode, "tool")[0]
    assert cancelled.wait(60)


@pytest.mark.long
def test_a_hung_tool_does_not_keep_python_from_exiting():
    program = (
        "import threading, test_episode_tools as t\n"
        "t.play(t.call('act'), tools=[t.tool_that(threading.Event().wait)], timeout=0.1)"
    )
    folders = [str(Path(file).parent) for file in (__file__, tiny.__file__)]
    command = [sys.executable, "-c", f"import sys; sys.path += {folders}\n{program}"]
    subprocess.run(command, check=True, timeout=300)


@settings(max_examples=15)
@given(st.lists(st.sampled_from(["<|end|>", "<|turn|>", "user: ", "<|", "é", " ", "\n"])))
def test_special_tokens_in_a_result_stay_text(pieces):
    output = "".join(pieces)
    (episode,) = play(call("act"), tools=[tool_that(lambda: output)])
    first, second = turn_spans(episode)
    between = episode.token_ids[first.stop : second.start]
    assert TOKENIZER.decode(between) == f"<|turn|>tool: {output}<|end|><|turn|>assistant: "
    assert sum(token in TOKENIZER.all_special_ids or token == 257 for token in between) == 3


def test_an_environment_sees_every_turn_and_may_answer_the_calls_of_schemas():
    seen = []

    async def step(message):
        seen.append(dict(message))
        calls = message.pop("tool_calls", [])  # which must not reach the episode's own messages
        return [{"role": "tool", "content": each["function"]["arguments"]} for each in calls]

    schema = {"type": "function", "function": {"name": "far", "parameters": {}}}
    (episode,) = play(call("far", to=2), environment=environment_that(step), tools=[schema])
    assert "system: far" in TOKENIZER.decode(episode.prompt_ids)
    assert said(episode, "tool") == ['{"to": 2}']
    assert seen == episode.messages[1::2]
    assert len(seen) == 2


@pytest.mark.parametrize("role", ["tool", "tool_response"])
def test_an_environments_results_are_bounded_under_any_role(role):
    flood = environment_that(lambda message: {"role": role, "content": "x" * 10**6})
    (episode,) = play("a", environment=flood, max_turns=2, max_tool_output=3)
    assert said(episode, role)[0].startswith("xxx\nError: The output has 1,000,000 characters")


def test_a_prompt_may_be_an_array_and_its_last_message_continued():
    chat = np.array([*chats("ter|Yes")[0], {"role": "assistant", "content": "Wa"}])
    options = {"max_turns": 2, "continue_final_message": True, "tokenizer": TOKENIZER}
    (episode,) = run_episodes(PARROT, [chat], Echo, **options)
    assert said(episode, "assistant") == ["Water", "Yes"]
    text = TOKENIZER.apply_chat_template(episode.messages, tokenize=False)
    assert TOKENIZER.decode(episode.prompt_ids + episode.token_ids) == text


def test_an_environment_keeps_to_one_thread():
    class Database:
        def __init__(self, prompt):
            self.connection = sqlite3.connect(":memory:")  # which refuses other threads

        def step(self, message):
            (value,) = self.connection.execute("select 6 * 7").fetchone()
            return {"role": "user", "content": str(value)}

    threads = set(threading.enumerate())
    episodes = play("a", "b", environment=Database, n=2, max_turns=3)
    assert [said(episode, "user")[1:] for episode in episodes] == [["42", "42"]] * 4
    eventually(lambda: set(threading.enumerate()) <= threads)


def test_async_code_keeps_its_loop_between_calls_and_beside_a_running_one():
    async def step(message):
        loops.append(asyncio.get_running_loop())

    async def notebook():
        return play("a", environment=environment_that(step))

    loops = []
    asyncio.run(notebook())
    play("a", environment=environment_that(step))
    assert loops[0] is loops[1]


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (raising(OSError("no sandbox")), "Creating the environment raised OSError: no sandbox"),
        (lambda prompt: None, "NoneType, which has no method step"),
        (environment_that(raising(ZeroDivisionError())), "step raised ZeroDivisionError"),
        (environment_that(exit_async), "step raised SystemExit"),
        (environment_that(lambda message: "text"), "returned str"),
        (environment_that(lambda message: [{"content": "x"}]), "each with a role and content"),
        (environment_that(lambda message: chats("x")[0] * 1025), "at most 1,024 messages"),
        (environment_that(lambda message: chats(threading.Lock())[0]), "returned list"),
        (environment_that(lambda message: chats(b"<|end|>")[0]), "content is of type bytes"),
        (environment_that(lambda message: chats("\ud800")[0]), "Unicode"),
        (None, "step did not return within 0.5 s"),
    ],
)
def test_a_broken_environment_ends_its_own_episodes_and_is_reported_once(broken, cause, hang):
    def environment(prompt):
        chosen = broken or environment_that(hang)
        return (chosen if prompt[0]["content"] == "bad" else Echo)(prompt)

    with pytest.warns(UserWarning, match=f"2 of 4 episodes .* episode 2. .*{cause}") as caught:
        episodes = play("good", "bad", environment=environment, n=2, max_turns=2, timeout=0.5)
    assert [warning.filename for warning in caught] == [__file__]
    assert [episode.finish_reason for episode in episodes] == ["max_turns"] * 2 + ["error"] * 2
    assert TOKENIZER.decode(episodes[3].token_ids) == "bad<|end|>"


@pytest.mark.parametrize("max_length", [1000, 10**5])
def test_an_answer_of_megabytes_ends_with_length_and_is_not_tokenized(max_length, monkeypatch):
    monkeypatch.delattr(Conversation, "bridge")
    flood = environment_that(lambda message: chats("x" * 10**7)[0])
    (episode,) = play("a", environment=flood, max_length=max_length)
    assert (episode.finish_reason, len(episode.messages)) == ("length", 2)


@settings(max_examples=30)
@given(st.integers(28, 133), st.integers(1, 8), st.integers(1, 4))
def test_an_episode_keeps_within_its_limits(max_length, max_tokens, max_turns):
    steps, ended = [], {}
    (episode,) = play(
        "one|two",
        environment=Echo,
        engine=Parrot(max_length),
        max_tokens=max_tokens,
        max_turns=max_turns,
        progress=steps.append,
        finished=ended.__setitem__,
    )
    turns = turn_spans(episode)
    ids = episode.prompt_ids + episode.token_ids
    assert len(ids) <= max_length
    assert max(map(len, turns)) <= max_tokens
    assert turns[-1].stop == len(episode.token_ids)
    is_cut = len(turns) < max_turns or len(ids) == max_length
    assert episode.finish_reason == ("length" if is_cut else "max_turns")
    text = TOKENIZER.apply_chat_template(episode.messages, tokenize=False)
    assert TOKENIZER.decode(ids).removesuffix("<|end|>") == text.removesuffix("<|end|>")
    assert (sum(steps), ended) == (max_turns * max_tokens, {0: episode})


def test_no_more_episodes_are_open_than_max_concurrent():
    counts, ended = [], []

    def environment(prompt):
        counts.append(len(counts) + 1 - len(ended))
        return Echo(prompt)

    options = {"n": 2, "max_turns": 2, "max_concurrent": 4}
    play(*"abcde", environment=environment, finished=lambda *_: ended.append(1), **options)
    assert len(counts) == 10
    assert max(counts) <= 4


def test_each_episode_may_have_its_own_prompt_and_tools():
    def setup(index, prompt):
        return Setup(
            messages=chats(call("act") + "!" * index)[0],
            tools=[tool_that(lambda: index)],
            chat_template_kwargs={"mood": "calm"},
            finish=lambda: ended.append(1 / (2 - index)),
        )

    ended = []
    with pytest.warns(UserWarning, match="Ending the environment raised ZeroDivisionError"):
        episodes = play("unused", environment=PerEpisode(setup), n=3)
    assert [said(episode, "tool") for episode in episodes] == [["0"], ["1"], ["2"]]
    assert [episode.finish_reason for episode in episodes] == ["stop", "stop", "error"]
    assert "act<|end|>calm" in TOKENIZER.decode(episodes[0].prompt_ids)
    assert sorted(ended) == [0.5, 1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"environment": None}, "need an environment or tools"),
        ({"environment": Echo([])}, "must be a class or a function"),
        ({"environment": None, "tools": [{"name": "add"}]}, "schema, which cannot be called"),
        ({"environment": None, "tools": [add, add]}, "Several tools are named add"),
        ({"tools": [lambda: 1]}, "needs type hints"),
        ({"tools": [add], "tokenizer": tiny.tokenizer()}, "tool"),
        ({"tokenizer": "gpt2"}, "must be a transformers tokenizer"),
        ({"engine": "gpt2"}, "need an Engine"),
        ({"chats": ["text"]}, "Prompt 0 is no chat"),
        ({"chats": chats("a")[0]}, "Prompt 0 is no chat"),
        ({"chats": chats("a", "b" * 99), "max_length": 90}, "Prompt 1 is too long: .* 90 "),
        ({"chats": [[{"role": "user", "content": "a", "lock": threading.Lock()}]]}, "be copied"),
        ({"max_turns": 0}, "max_turns must be at least 1"),
        ({"timeout": float("nan")}, "timeout must be a number"),
        ({"max_tool_output": None}, "max_tool_output must be an integer"),
        ({"n": 0}, "n must be at least 1"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(options, cause):
    made = []
    usual = {"engine": PARROT, "chats": chats("a"), "tokenizer": TOKENIZER}
    with pytest.raises(LowrollError, match=cause):
        run_episodes(**usual | {"environment": made.append} | options)
    assert not made
