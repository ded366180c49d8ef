"""Small things that many tests need."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lowroll import score

from harness import Environment, peer_folder

_NO_PEERS = "the peers are not installed; `python benchmarks/peers.py` installs them"


def absent(reason):
    """Skip a test whose outside material is missing. In CI nothing may be."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def same_bits(a, b):
    """Unlike `torch.equal`, this tells 0.0 from -0.0 and minds the type."""
    raw = [x.contiguous().flatten().view(torch.uint8) for x in (a, b)]
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(*raw)


def same_rollouts(first, second):
    return len(first) == len(second) and all(
        a.token_ids == b.token_ids
        and same_bits(a.logprobs, b.logprobs)
        and (a.experts is b.experts is None or same_bits(a.experts, b.experts))
        for a, b in zip(first, second, strict=True)
    )


def assert_exact(policy, rollouts):
    with torch.no_grad():
        for logprobs, rollout in zip(score(policy, rollouts), rollouts, strict=True):
            assert same_bits(logprobs.cpu(), rollout.logprobs)


def gradients(policy, rollouts, **options):
    """Of a sum of the logprobs in which each has a weight of its own."""
    policy.zero_grad()
    logprobs = torch.cat(score(policy, rollouts, **options))
    (logprobs * torch.arange(len(logprobs)).cos().to(logprobs)).sum().backward()
    return {name: p.grad for name, p in policy.named_parameters() if p.grad is not None}


def assert_gradients_match(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    floor = 1e-4 * max(gradient.norm() for gradient in theirs.values())  # some are zero in theory
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() <= tolerance * max(gradient.norm(), floor), name


def assert_invariant(run, count):
    """`run(rows)` gives each row the same bits in any company, and on any number of threads."""
    whole = run(torch.arange(count))
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        for size in (1, 2, 3, 4, 5, 6, 7, 13, count):
            rows = torch.randperm(count)[:size]
            assert same_bits(run(rows), whole[rows]), (threads, size)


def installed(requirements):
    """The folder that holds these peers."""
    if not (packages := peer_folder(*requirements)).is_dir():
        absent(_NO_PEERS)
    return packages


def python_of(environment):
    return environment.python or absent(_NO_PEERS)


def run_beside(peers, *arguments, **environment):
    """Run Python, offline, in these peers' environment or with them on its path, for its output."""
    is_apart = isinstance(peers, Environment)
    folders = [
        None if is_apart else installed(peers),
        Path(__file__).parent,
        os.environ.get("PYTHONPATH"),
    ]
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders)))}
    environment |= {"HF_HUB_OFFLINE": "1", "TORCH_COMPILE_DISABLE": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    python = python_of(peers) if is_apart else sys.executable
    result = subprocess.run(
        [python, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout
