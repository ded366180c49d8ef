"""The process that runs a user's reward function.

It reads pickled requests from its standard input, and answers each with a line of JSON. The first
request names the function, and every later one is a list of calls. The function runs on the main
thread, where it may use signals, as math-verify does.
"""

import asyncio
import faulthandler
import importlib
import importlib.util
import inspect
import json
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from functools import partial, reduce
from numbers import Real
from pathlib import Path
from statistics import fmean
from types import ModuleType
from typing import Any

from lowroll.errors import short_message
from lowroll.rewards.forms import Call, Parameters, is_factory

# A call that holds the GIL keeps `_end_with` from running. It ends this long after the time limit.
_ORPHAN_SECONDS = 30


def _imported(name: str) -> Any:
    """Import `package.module:function`, or `file.py:function`."""
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    file = Path(source).expanduser()
    # As `python file.py` and `python -m module` would, so that it can import its neighbours.
    sys.path.append(str(file.resolve().parent if source.endswith(".py") else Path.cwd()))
    if source.endswith(".py"):
        # As a module, its functions can be pickled for a pool of processes of its own.
        found = importlib.util.find_spec(file.stem) if file.stem.isidentifier() else None
        is_own = found and found.origin == str(file.resolve())
        module = ModuleType(file.stem if is_own else "lowroll_reward")
        sys.modules[module.__name__] = module
        module.__file__ = str(file)
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    else:
        module = importlib.import_module(source)
    return reduce(getattr, attribute.split("."), module)


def _loaded(name: str, options: Mapping[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Give the function with those of the options that it takes, and a description of it."""
    function = _imported(name)
    parameters = Parameters.of(function)
    taken = {key: value for key, value in options.items() if parameters.accepts(key)}
    if is_factory(function, taken):
        function = function(**taken)
        parameters = Parameters.of(function)
    else:
        parameters, function = parameters.without(taken), partial(function, **taken)
    return function, {"parameters": vars(parameters), "options": list(taken)}


def _plain(value: Any) -> Any:
    """Turn what JSON lacks, such as tensors, into what it has."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    return float(value) if isinstance(value, Real) else repr(value)


def _failure(error: BaseException) -> dict[str, Any]:
    place = traceback.extract_tb(error.__traceback__)[-1]
    if isinstance(error, SystemExit):
        what, detail = f"called sys.exit({error.code!r})", "A reward must return its score."
    else:
        what, detail = f"raised {type(error).__name__}", short_message(error)
    return {"failure": f"{what} at {place.filename}, line {place.lineno}", "detail": detail}


class _Logs:
    """What a function in TRL's form reports beside its scores."""

    def __init__(self) -> None:
        self.columns, self.metrics = dict[str, list[Any]](), dict[str, list[float]]()

    def log_extra(self, column: str, values: Any) -> None:
        self.columns[str(column)] = list(values)

    def log_metric(self, name: str, value: Any) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))


def _begin(function: Callable[..., Any], call: Call) -> tuple[Any, _Logs]:
    logs = _Logs()
    loggers = {name: getattr(logs, name) for name in call.loggers}
    return function(*call.arguments, **call.keywords, **loggers), logs


def _outcome(value: Any, logs: _Logs) -> dict[str, Any]:
    metrics = {name: fmean(values) for name, values in logs.metrics.items()}
    outcome = {"value": value, "columns": logs.columns, "metrics": metrics}
    return json.loads(json.dumps(outcome, default=_plain, skipkeys=True))


async def _awaited(result: Any, logs: _Logs, seconds: float) -> dict[str, Any]:
    limit = asyncio.timeout(seconds)
    try:
        async with limit:
            return _outcome(await result, logs)
    except BaseException as error:  # whatever the user's function raises
        return {"timed_out": True} if limit.expired() else _failure(error)


def _run(
    function: Callable[..., Any], calls: list[Call], seconds: float, loop: asyncio.AbstractEventLoop
) -> list[dict[str, Any]]:
    """Make the calls, all at once if they are async. A plain one may run a loop of its own."""
    outcomes: list[Any] = []
    for call in calls:
        try:
            result, logs = _begin(function, call)
            if inspect.isawaitable(result):
                outcomes.append(loop.create_task(_awaited(result, logs, seconds)))
            else:
                outcomes.append(_outcome(result, logs))
        except BaseException as error:  # whatever the user's function raises
            outcomes.append(_failure(error))
    return [o if isinstance(o, dict) else loop.run_until_complete(o) for o in outcomes]


def _end_with(parent: int) -> None:
    """Once the parent is gone, kill this process and all that it started."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    if sys.platform != "win32":
        threading.Thread(target=_end_with, args=[int(sys.argv.pop())], daemon=True).start()
    # The function keeps neither pipe: what it prints goes to standard error, and it reads nothing.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr

    def reply(message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    sys.path[:], name, options, seconds = pickle.load(requests)
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    try:
        function, description = _loaded(name, options)
    except BaseException as error:  # whatever importing the user's code raises
        reply({"failure": f"{type(error).__name__}: {short_message(error)}"})
        return
    reply(description)
    while requests.peek(1):
        calls = pickle.load(requests)
        faulthandler.dump_traceback_later(seconds + _ORPHAN_SECONDS, exit=True, file=nowhere)
        reply(_run(function, calls, seconds, loop))
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()
