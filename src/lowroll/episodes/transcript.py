"""Joining an episode's turns into one rollout."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lowroll.rollout import Rollout


class Transcript:
    """An episode's turns so far. Each turn's prompt must extend the tokens of the one before.

    A turn's rollout repeats its whole prompt, so only what is new in it is kept.
    """

    def __init__(self, first: Rollout) -> None:
        self._first = first
        self.last = first
        self._starts: list[int] = []  # of each turn, in the episode's `token_ids`
        self._turns: list[Rollout] = []  # with no prompt, and only their new rows of experts
        self._num_routed = 0
        self.add(first)

    def __len__(self) -> int:
        return len(self._turns)

    def add(self, turn: Rollout) -> None:
        """Append a turn.

        A token keeps the experts of the turn that first computed it. A later one computes it again
        only after a sync, with other weights than sampled the tokens that follow it.
        """
        experts = None if turn.experts is None else turn.experts[self._num_routed :].clone()
        self._num_routed = len(turn.prompt_ids) + len(turn.token_ids) - 1
        self._starts.append(len(turn.prompt_ids) - len(self._first.prompt_ids))
        self._turns.append(replace(turn, prompt_ids=[], experts=experts))
        self.last = turn

    def join(self, **fields: Any) -> Rollout:
        """Build the episode's rollout, with some more of its fields."""
        first, last = self._first, self.last
        token_ids = last.prompt_ids[len(first.prompt_ids) :] + last.token_ids
        mask = torch.zeros(len(token_ids), dtype=torch.bool)
        for start, turn in zip(self._starts, self._turns, strict=True):
            mask[start : start + len(turn.token_ids)] = True

        def concatenate(name: str) -> Tensor | None:
            parts = [getattr(turn, name) for turn in self._turns]
            return None if any(part is None for part in parts) else torch.cat(parts)

        def spread(name: str, fill: float) -> Any:
            """Put the turns' values at the sampled positions, and `fill` between them."""
            if (values := concatenate(name)) is None:
                return None
            return values.new_full((len(mask), *values.shape[1:]), fill).index_put_((mask,), values)

        return replace(
            first,
            token_ids=token_ids,
            mask=mask,
            logprobs=spread("logprobs", 0),
            top_token_ids=spread("top_token_ids", 0),
            top_logprobs=spread("top_logprobs", -torch.inf),
            experts=concatenate("experts"),
            text=last.text,
            later_versions=self._later_versions(),
            **fields,
        )

    def _later_versions(self) -> tuple[tuple[int, int], ...]:
        changes = [(0, self._first.version)]
        for start, turn in zip(self._starts, self._turns, strict=True):
            for offset, version in ((0, turn.version), *turn.later_versions):
                if version != changes[-1][1]:
                    changes.append((start + offset, version))
        return tuple(changes[1:])
