"""Tests that run on a GPU, or under TRITON_INTERPRET=1, as in tests/kernels/test_triton.py."""

import dataclasses
import os

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

# These need graphs, or would take the interpreter hours. The simulated device runs the first two.
_NOT_INTERPRETED = ["test_commands.py", "test_lora_graphs.py", "test_real_shapes.py"]
collect_ignore = _NOT_INTERPRETED if INTERPRETED else []


@pytest.fixture(scope="session", autouse=True)
def device(simulated):
    if simulated:
        return simulated
    if not (INTERPRETED or torch.cuda.is_available()):
        pytest.skip("there is no GPU, and TRITON_INTERPRET is not 1")
    return torch.device("cpu" if INTERPRETED else "cuda:0")


@pytest.fixture(scope="session", autouse=True)
def _patch_once_a_launch():
    """Speed up the interpreter, which patches all of Triton's language at each helper's call."""
    if not INTERPRETED:
        return
    from triton.runtime import interpreter

    patch, run, done = interpreter._patch_lang, interpreter.InterpretedFunction.run, set()

    def patch_once(function):
        if (is_ours := function.__module__.startswith("lowroll")) not in done:
            done.add(is_ours)
            return patch(function)
        return None

    interpreter._patch_lang = patch_once
    # It would also redo every integer operation in 64 bits, for an assertion that it then drops.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    interpreter.InterpretedFunction.run = lambda *a, **k: done.clear() or run(*a, **k)
