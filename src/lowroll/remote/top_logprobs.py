"""Reading the likeliest tokens at each position from a server's answer."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from lowroll.rollout import Rollout, Sampling


def completion_settings(sampling: Sampling) -> dict[str, Any]:
    """Return the settings as /v1/completions names them, asking for the logprobs too."""
    settings = sampling.document()
    settings["logprobs"] = settings.pop("top_logprobs", 0)
    return settings | ({"return_tokens_as_token_ids": True} if settings["logprobs"] else {})


def completion_pairs(
    top_logprobs: Mapping[str, float], floor: float = -math.inf
) -> Iterator[tuple[int, float]]:
    """Read one position of a completion's `top_logprobs`. A server sends `floor` for -inf."""
    for name, logprob in top_logprobs.items():
        if logprob > floor:
            yield int(name.removeprefix("token_id:")), logprob


def with_top_logprobs(
    rollout: Rollout, positions: Sequence[Iterable[tuple[int, float]]], count: int
) -> Rollout:
    """Give a rollout the best `count` of each position's tokens, padded as the engine pads them."""
    token_ids = torch.zeros(len(positions), count, dtype=torch.int32)
    logprobs = torch.full((len(positions), count), -torch.inf, dtype=torch.float32)
    for row, pairs in enumerate(positions):
        best = sorted(pairs, key=lambda pair: -pair[1])[:count]
        token_ids[row, : len(best)] = token_ids.new_tensor([token for token, _ in best])
        logprobs[row, : len(best)] = logprobs.new_tensor([logprob for _, logprob in best])
    return replace(rollout, top_token_ids=token_ids, top_logprobs=logprobs)
