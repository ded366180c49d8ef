"""The process that runs a user's reward function.

It reads pickled requests from its standard input, and answers each with a line of JSON. The first
request names the function, and every later one is a list of calls. The function runs on the main
thread, where it may use signals, as math-verify does.
"""

import asyncio
import faulthandler
import inspect
import json
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from statistics import fmean
from typing import Any

from lowroll.errors import short_message
from lowroll.rewards.forms import KNOWN_PARAMS, Call, Outcome, RewardSignature
from lowroll.utils.importing import import_object

Function = Callable[..., Any]

# A call that holds the GIL keeps `_watch_parent` from running. It ends this long after its timeout.
_ORPHAN_SECONDS = 30


def main() -> None:
    if sys.platform != "win32":
        threading.Thread(target=_watch_parent, args=[int(sys.argv.pop())], daemon=True).start()
    # The function keeps neither pipe: what it prints goes to standard error, and it reads nothing.
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "w")
    devnull = os.open(os.devnull, os.O_RDWR)
    os.dup2(devnull, 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr

    def reply(message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    sys.path[:], name, options, timeout = pickle.load(requests)
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    try:
        function, description = _load_reward(name, options)
    except BaseException as error:  # Importing the user's code may raise anything.
        reply({"failure": f"{type(error).__name__}: {short_message(error)}"})
        return
    reply(description)
    while requests.peek(1):
        calls = pickle.load(requests)
        faulthandler.dump_traceback_later(timeout + _ORPHAN_SECONDS, exit=True, file=devnull)
        reply(_run_calls(function, calls, timeout, loop))
        faulthandler.cancel_dump_traceback_later()


def _watch_parent(parent_pid: int) -> None:
    """Kill this process, and all that it started, once the parent is gone."""
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os.killpg(os.getpid(), signal.SIGKILL)


def _load_reward(name: str, options: Mapping[str, Any]) -> tuple[Function, dict[str, Any]]:
    """Return the function with those of the options that it takes, and a description of it."""
    function = import_object(name)
    signature = RewardSignature.from_callable(function)
    taken = {key: value for key, value in options.items() if signature.accepts(key)}
    if _is_factory(function, signature, taken):
        function = function(**taken)
        signature = RewardSignature.from_callable(function)
    else:
        function = partial(function, **taken)
        signature = signature.without(taken)
    return function, {"signature": vars(signature), "options": list(taken)}


def _is_factory(function: Function, signature: RewardSignature, options: Collection[str]) -> bool:
    """Tell a class, or a function that makes a reward from options alone, from a reward."""
    takes_samples = KNOWN_PARAMS.intersection(signature.positional + signature.named)
    if takes_samples or signature.without(options).required:
        return False
    could_score = len(signature.positional) >= 3 and not options
    is_variadic = signature.has_args or signature.has_kwargs
    return inspect.isclass(function) or not (could_score or is_variadic)


@dataclass
class _CallLog:
    """The columns and metrics that a function in TRL's form reports beside its scores."""

    columns: dict[str, list[Any]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)

    def log_extra(self, column: str, values: Any) -> None:
        self.columns[str(column)] = list(values)

    def log_metric(self, name: str, value: Any) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))


def _run_calls(
    function: Function, calls: list[Call], timeout: float, loop: asyncio.AbstractEventLoop
) -> list[Outcome]:
    """Make the calls, all at once if they are async. A plain one may run a loop of its own."""
    outcomes: list[Outcome | asyncio.Task[Outcome]] = []
    for call in calls:
        log = _CallLog()
        loggers = {name: getattr(log, name) for name in call.loggers}
        try:
            result = function(*call.args, **call.kwargs, **loggers)
            if inspect.isawaitable(result):
                outcomes.append(loop.create_task(_await_call(result, log, timeout)))
            else:
                outcomes.append(_success(result, log))
        except BaseException as error:  # The user's function may raise anything.
            outcomes.append(_failure(error))
    return [each if isinstance(each, dict) else loop.run_until_complete(each) for each in outcomes]


async def _await_call(result: Any, log: _CallLog, timeout: float) -> Outcome:
    deadline = asyncio.timeout(timeout)
    try:
        async with deadline:
            return _success(await result, log)
    except BaseException as error:  # The user's function may raise anything.
        return {"timed_out": True} if deadline.expired() else _failure(error)


def _success(value: Any, log: _CallLog) -> Outcome:
    """Build a call's outcome in JSON's types, so that a value without any fails this call alone."""
    metrics = {name: fmean(values) for name, values in log.metrics.items()}
    outcome = {"value": value, "columns": log.columns, "metrics": metrics}
    return json.loads(json.dumps(outcome, default=_to_json_type, skipkeys=True))


def _to_json_type(value: Any) -> Any:
    """Turn what JSON lacks, such as tensors, into what it has."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    return float(value) if isinstance(value, Real) else repr(value)


def _failure(error: BaseException) -> Outcome:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    at = f"at {frame.filename}, line {frame.lineno}"
    if isinstance(error, SystemExit):
        detail = "A reward must return its score."
        return {"failure": f"called sys.exit({error.code!r}) {at}", "detail": detail}
    return {"failure": f"raised {type(error).__name__} {at}", "detail": short_message(error)}


if __name__ == "__main__":
    main()
