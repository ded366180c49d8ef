"""Rollouts from any engine against the trainer, and the usual causes of a large mismatch.

Each cause says what the logprobs would be if it held. It is reported if that fits them clearly
better than the settings as they were declared.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from rich.progress import Progress
from torch import Tensor

from lowroll.analysis.audit.trainer import Trainer, trainer_bytes
from lowroll.compat import plan
from lowroll.engine import Engine
from lowroll.offpolicy import mismatch
from lowroll.offpolicy.metrics import as_json
from lowroll.policy.scoring import sampled
from lowroll.rollout import Rollout, Sampling
from lowroll.utils import memory

FORMAT_VERSION = 1
_TEMPERATURES = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.2)
_CUTS = (*((0, p) for p in (0.5, 0.8, 0.9, 0.95)), *((k, 1.0) for k in (5, 10, 20, 40, 50)))
_TAILS = (0.02, 0.05, 0.1, 0.2)
_BETTER, _SIGMAS = 0.8, 4  # a cause must shrink the mean gap this far, and this surely
_YARDSTICK = 2.5
_LEAST_TOKENS = 100  # Fewer can show a gross fault, but cannot rule one out.
_DECLARED = ("declared", "")

Reading = tuple[str, str]
"""A cause's name, and what it means."""


@dataclass(frozen=True)
class Cause:
    """`name` is `temperature`, `truncation`, `shift` or `weights`."""

    name: str
    message: str


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Gaps are mean distances from the trainer's logprobs: the file's, and ours in `format`.

    `tokens_needed` is about how many would settle a cause that these only hint at.
    """

    rollouts: int
    tokens: int
    gap: float
    format: str
    expected_gap: float
    mismatch: dict[str, float | None]
    causes: list[Cause]
    tokens_needed: int | None

    def document(self) -> dict[str, Any]:
        return {
            "rollouts": self.rollouts,
            "tokens": self.tokens,
            "gap": self.gap,
            "format": self.format,
            "expected_gap": self.expected_gap,
            "mismatch": self.mismatch,
            "causes": [{"name": each.name, "message": each.message} for each in self.causes],
            "tokens_needed": self.tokens_needed,
        }


class _Distributions:
    """One rollout's, under any settings. Each is sorted once."""

    def __init__(self, raw: Tensor, rollout: Rollout) -> None:
        self._ranked, order = raw.sort(dim=1, descending=True, stable=True)
        self._rank = (
            (order == torch.tensor(rollout.token_ids)[:, None]).byte().argmax(1, keepdim=True)
        )
        self._tempered: dict[float, tuple[Tensor, Tensor]] = {}

    def _at(self, temperature: float) -> tuple[Tensor, Tensor]:
        """The logprob of each sampled token, and the mass of the best 1, 2, ... tokens."""
        if temperature not in self._tempered:
            logprobs = (self._ranked / temperature).log_softmax(1)
            self._tempered[temperature] = logprobs.gather(1, self._rank), logprobs.exp().cumsum(1)
        return self._tempered[temperature]

    def logprobs(self, temperature: float, top_k: int, top_p: float) -> Tensor:
        """As `score` gives them: a token that would be cut off is kept."""
        own, masses = self._at(temperature)
        last = torch.full_like(self._rank, min(top_k or masses.shape[1], masses.shape[1]) - 1)
        if top_p < 1:
            last = torch.searchsorted(masses, top_p * masses.gather(1, last)).minimum(last)
        return (own - (masses.gather(1, last) + own.exp() * (self._rank > last)).log())[:, 0]

    def tail(self, temperature: float, share: float) -> Tensor:
        """How many tokens lie beyond the best 1 − share of the mass, and how many should."""
        _, masses = self._at(temperature)
        last = torch.searchsorted(masses, masses[:, -1:] * (1 - share))
        return torch.stack([(self._rank > last).sum(), (1 - masses.gather(1, last)).sum()])


def _readings(rollout: Rollout, trainer: _Distributions) -> Iterator[tuple[Reading, Tensor]]:
    """What the engine would have reported under each."""
    temperature, top_k, top_p = rollout.sampling.distribution
    yield _DECLARED, (declared := trainer.logprobs(temperature, top_k, top_p))
    raw = (
        "The logprobs were taken before the temperature was applied. In vLLM, pass "
        "--logprobs-mode processed_logprobs."
    )
    yield ("temperature", raw), declared if temperature == 1 else trainer.logprobs(1.0, 0, 1.0)
    whole = (
        "The logprobs were taken before top-k or top-p cut the distribution, so they are not those "
        "that the tokens were drawn with. Sample with top-p 1, or have the engine renormalize."
    )
    yield ("truncation", whole), trainer.logprobs(temperature, 0, 1.0)
    for other in _TEMPERATURES:
        told = f"The logprobs fit a temperature of about {other:g}, not the declared one."
        yield ("temperature", told), trainer.logprobs(other, top_k, top_p)
    for k, p in _CUTS:
        cut = f"top-k {k}" if k else f"top-p {p}"
        told = (
            f"The logprobs fit sampling that was truncated at about {cut}, which the trainer was "
            "not told. Engines often take such a default from the model's generation_config.json."
        )
        yield ("truncation", told), trainer.logprobs(temperature, k, p)
    reported = rollout.logprobs
    for word, values in (
        ("before", torch.cat([reported[:1], declared[:-1]])),
        ("after", torch.cat([declared[1:], reported[-1:]])),
    ):
        yield (
            (
                "shift",
                f"The logprobs are shifted by one: each belongs to the token {word} its own.",
            ),
            values,
        )


def diagnose(model: str, format: Any, rollouts: list[Rollout], progress: Progress) -> Diagnosis:
    """`format` is the one that the engine held, which sets how large a gap is to be expected."""
    layout, task = plan(model, format), progress.add_task("scoring", total=2 * len(rollouts))
    memory.require(trainer_bytes(layout), f"holding {model} as a trainer", "Close other programs.")
    plain = [replace(rollout, sampling=Sampling()) for rollout in rollouts]
    longest = max(len(rollout.fed_ids) for rollout in rollouts) + 1
    engine, ours = Engine(model, format, kv_cache_tokens=max(longest, 4096)), []
    for rollout, untempered in zip(rollouts, plain, strict=True):
        ((raw, _),) = engine.evaluate([untempered])
        tempered = (raw / rollout.sampling.distribution[0]).log_softmax(1)
        ours.append(sampled(tempered, rollout))
        progress.advance(task)
    del engine

    fits, yardstick = defaultdict[Reading, list[Tensor]](list), []
    tails = torch.zeros(len(_TAILS), 2)
    for rollout, own, (raw, _) in zip(
        rollouts, ours, Trainer(model, layout).evaluate(plain), strict=True
    ):
        trainer, (temperature, top_k, top_p) = (
            _Distributions(raw, rollout),
            rollout.sampling.distribution,
        )
        for reading, values in _readings(rollout, trainer):
            fits[reading].append(values)
        yardstick.append(trainer.logprobs(temperature, 0, 1.0) - own)
        if rollout.sampling.temperature and (top_k, top_p) == (0, 1):
            tails += torch.stack([trainer.tail(temperature, share) for share in _TAILS])
        progress.advance(task)

    reported, expected = [rollout.logprobs for rollout in rollouts], torch.cat(yardstick).abs()
    gaps = {key: (torch.cat(rows) - torch.cat(reported)).abs() for key, rows in fits.items()}
    causes, needed = _causes(gaps, tails, expected, layout.format)
    return Diagnosis(
        rollouts=len(rollouts),
        tokens=len(expected),
        gap=float(gaps[_DECLARED].mean()),
        format=layout.format,
        expected_gap=float(expected.mean()),
        mismatch=as_json(mismatch(fits[_DECLARED], reported)),
        causes=causes,
        tokens_needed=needed,
    )


def _tokens_to_show(excess: Tensor) -> int:
    """Estimate how many tokens it takes to be sure of this positive mean of paired differences."""
    if len(excess) < 2:
        return _LEAST_TOKENS
    return math.ceil((_SIGMAS * excess.std() / excess.mean()) ** 2)


def _causes(
    gaps: dict[Reading, Tensor], tails: Tensor, expected: Tensor, format: str
) -> tuple[list[Cause], int | None]:
    """Give the causes that are sure; or if there are none, the tokens needed to say so."""
    declared, best = gaps[_DECLARED], min(gaps, key=lambda reading: gaps[reading].mean())
    causes, tokens, needs = [], len(declared), [_LEAST_TOKENS]

    def is_sure(excess: Tensor) -> bool:
        needs.append(_tokens_to_show(excess))
        return needs[-1] <= tokens

    if gaps[best].mean() < _BETTER * declared.mean() and is_sure(declared - gaps[best]):
        causes.append(Cause(*best))
    else:
        best = _DECLARED
    left, usual = float(gaps[best].mean()), float(expected.mean())
    if left > _YARDSTICK * usual + 1e-3 and is_sure(gaps[best] - expected):
        message = (
            f"The mean gap {'is' if best == _DECLARED else 'would still be'} {left:.3g}, where "
            f"{format} explains {usual:.3g}. The engine holds other weights than this model's "
            "(a stale or broken sync?), or a coarser format, which --format would say."
        )
        causes.append(Cause("weights", message))
    causes = causes or _missing_tail(tails)
    return causes, None if causes or max(needs) <= tokens else -(-max(needs) // 100) * 100


def _missing_tail(tails: Tensor) -> list[Cause]:
    for share, (seen, due) in zip(_TAILS, tails.tolist(), strict=True):
        if seen < due / 3 and due - seen > _SIGMAS * due**0.5:
            message = (
                f"Only {seen:.0f} tokens come from the least likely {share:.0%} of the mass, "
                f"where {due:.0f} should. Sampling was truncated, or colder than declared, and "
                "the logprobs do not show it."
            )
            return [Cause("truncation", message)]
    return []
