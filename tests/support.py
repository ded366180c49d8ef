"""Small things that many tests need."""

import os

import pytest
import torch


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
