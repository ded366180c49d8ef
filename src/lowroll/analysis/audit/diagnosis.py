"""Rollouts from any engine against the trainer, and the usual causes of a large mismatch.

Each cause says what the logprobs would be if it held. It is reported if that fits them clearly
better than the settings as they were declared.
"""

import gc
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lowroll.analysis.audit.checkpoint import AuditedCheckpoint
from lowroll.analysis.audit.trainer import ReferenceTrainer, trainer_bytes
from lowroll.compat import plan
from lowroll.engine import Engine
from lowroll.kernels import kernel_device
from lowroll.offpolicy import mismatch
from lowroll.offpolicy.metrics import as_json
from lowroll.policy.scoring import gather_sampled, sampled_ids
from lowroll.rollout import Rollout, turn_spans
from lowroll.utils import memory
from lowroll.utils.progress import Progress

FORMAT_VERSION = 1
_TEMPERATURES = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.2)
# Pairs of top-k and top-p.
_TRUNCATIONS = [(0, p) for p in (0.5, 0.8, 0.9, 0.95)] + [(k, 1.0) for k in (5, 10, 20, 40, 50)]
_TAIL_MASSES = (0.02, 0.05, 0.1, 0.2)
_BETTER_FIT = 0.8  # A cause must shrink the mean gap to this share of what it was,
_SIGMAS = 4  # and by this many standard errors.
_EXCESS_GAP = 2.5  # A gap of this many times the format's own points to other weights.
_MIN_TOKENS = 100  # Fewer can show a gross fault, but cannot rule one out.


@dataclass(frozen=True)
class Cause:
    """A fault that would explain a mismatch: `temperature`, `truncation`, `shift` or `weights`."""

    name: str
    message: str


_NO_FAULT = Cause("declared", "")
_BEFORE_TEMPERATURE = Cause(
    "temperature",
    "The logprobs were taken before the temperature was applied. In vLLM, pass "
    "--logprobs-mode processed_logprobs.",
)
_BEFORE_TRUNCATION = Cause(
    "truncation",
    "The logprobs were taken before top-k or top-p cut the distribution, so they are not those "
    "that the tokens were drawn with. Sample with top-p 1, or have the engine renormalize.",
)


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What is wrong with some rollouts. The field names, and those of `Cause`, are `--json` keys.

    Attributes:
        gap: the mean distance of the rollouts' logprobs from the trainer's.
        expected_gap: the same for lowroll's engine in `format`.
        tokens_needed: about how many would settle a cause that these only hint at.
    """

    rollouts: int
    tokens: int
    gap: float
    format: str
    expected_gap: float
    mismatch: dict[str, float | None]
    causes: list[Cause]
    tokens_needed: int | None


class _SortedLogits:
    """The trainer's distributions for one rollout, sorted once to be read under any sampling."""

    def __init__(self, logits: Tensor, rollout: Rollout) -> None:
        self._sorted, order = logits.sort(dim=1, descending=True, stable=True)
        is_sampled = order == sampled_ids(rollout)[:, None]
        self._rank = is_sampled.byte().argmax(1, keepdim=True)  # [tokens, 1]
        self._by_temperature: dict[float, tuple[Tensor, Tensor]] = {}

    def _at(self, temperature: float) -> tuple[Tensor, Tensor]:
        """Return each sampled token's logprob, and the mass of the best 1, 2, ... tokens."""
        if temperature not in self._by_temperature:
            logprobs = (self._sorted / temperature).log_softmax(1)
            cumulative = logprobs.exp().cumsum(1)
            self._by_temperature[temperature] = logprobs.gather(1, self._rank), cumulative
        return self._by_temperature[temperature]

    def logprobs(self, temperature: float, top_k: int = 0, top_p: float = 1.0) -> Tensor:
        """Compute the sampled tokens' logprobs. As in `score`, one that would be cut is kept."""
        own, cumulative = self._at(temperature)
        vocab_size = cumulative.shape[1]
        last = torch.full_like(self._rank, min(top_k or vocab_size, vocab_size) - 1)
        if top_p < 1:
            last = torch.searchsorted(cumulative, top_p * cumulative.gather(1, last)).minimum(last)
        kept_mass = cumulative.gather(1, last) + own.exp() * (self._rank > last)
        return (own - kept_mass.log())[:, 0]

    def tail_counts(self, temperature: float, mass: float) -> Tensor:
        """Count the sampled tokens in the least likely `mass`, and how many should be there."""
        _, cumulative = self._at(temperature)
        last = torch.searchsorted(cumulative, cumulative[:, -1:] * (1 - mass))
        return torch.stack([(self._rank > last).sum(), (1 - cumulative.gather(1, last)).sum()])


def _hypotheses(rollout: Rollout, trainer: _SortedLogits) -> Iterator[tuple[Cause, Tensor]]:
    """Yield each possible cause, with the logprobs that an engine would report if it held."""
    temperature, top_k, top_p = rollout.sampling.distribution
    declared = trainer.logprobs(temperature, top_k, top_p)
    yield _NO_FAULT, declared
    yield _BEFORE_TEMPERATURE, declared if temperature == 1 else trainer.logprobs(1.0)
    yield _BEFORE_TRUNCATION, trainer.logprobs(temperature)
    for other in _TEMPERATURES:
        message = f"The logprobs fit a temperature of about {other:g}, not the declared one."
        yield Cause("temperature", message), trainer.logprobs(other, top_k, top_p)
    for k, p in _TRUNCATIONS:
        cut = f"top-k {k}" if k else f"top-p {p}"
        message = (
            f"The logprobs fit sampling that was truncated at about {cut}, which the trainer was "
            "not told. Engines often take such a default from the model's generation_config.json."
        )
        yield Cause("truncation", message), trainer.logprobs(temperature, k, p)
    shift = "The logprobs are shifted by one: each belongs to the token {} its own."
    # At the edge of a turn there is no neighbor to compare with, so the reported value stands.
    reported = rollout.logprobs[rollout.mask]
    lengths = torch.tensor(list(map(len, turn_spans(rollout))))
    ends = lengths.cumsum(0)
    for side, step, edges in (("before", 1, ends - lengths), ("after", -1, ends - 1)):
        shifted = declared.roll(step).index_put((edges,), reported[edges])
        yield Cause("shift", shift.format(side)), shifted


def diagnose(
    model: str,
    format: str | AuditedCheckpoint,
    rollouts: list[Rollout],
    progress: Progress,
    device: str | torch.device = "cpu",
) -> Diagnosis:
    """Name the causes of a mismatch. `format`, the engine's, sets the gap that is expected.

    It may be a quantized checkpoint of the model, which the engine held as it is stored.
    """
    device = kernel_device(device)
    if isinstance(format, str):
        planned, load = plan(model, format), partial(Engine, model, format)
    else:
        planned, load = format.plan, partial(Engine, format.location, kv_format=format.kv_format)
        format.compare(progress)  # which warns of other weights
    progress.begin("scoring", 2 * len(rollouts))
    needed = trainer_bytes(planned, device)
    memory.require(needed, f"holding {model} as a trainer", "Close other programs.", device)
    untempered = [
        replace(r, sampling=replace(r.sampling, temperature=1, top_k=0, top_p=1)) for r in rollouts
    ]
    longest = max(len(rollout.fed_ids) for rollout in rollouts) + 1
    engine = load(device=device, kv_cache_tokens=max(longest, 4096))
    our_logprobs = []
    for rollout, plain in zip(rollouts, untempered, strict=True):
        ((logits, _),) = engine.evaluate([plain])
        temperature, _, _ = rollout.sampling.distribution
        logprobs = (logits[rollout.mask] / temperature).log_softmax(1)
        our_logprobs.append(gather_sampled(logprobs, rollout))
        progress.advance()
    del engine
    gc.collect()  # An engine is part of a reference cycle, and the trainer needs its memory.

    fits = defaultdict[Cause, list[Tensor]](list)
    our_gaps = []
    tails = torch.zeros(len(_TAIL_MASSES), 2)
    evaluations = ReferenceTrainer(model, planned, device).evaluate(untempered)
    for rollout, ours, (logits, _) in zip(rollouts, our_logprobs, evaluations, strict=True):
        trainer = _SortedLogits(logits, rollout)
        temperature, top_k, top_p = rollout.sampling.distribution
        for cause, logprobs in _hypotheses(rollout, trainer):
            fits[cause].append(logprobs)
        our_gaps.append(trainer.logprobs(temperature) - ours)
        if rollout.sampling.temperature and (top_k, top_p) == (0, 1):
            tails += torch.stack([trainer.tail_counts(temperature, m) for m in _TAIL_MASSES])
        progress.advance()

    reported = [rollout.logprobs[rollout.mask] for rollout in rollouts]
    expected = torch.cat(our_gaps).abs()
    gaps = {cause: (torch.cat(rows) - torch.cat(reported)).abs() for cause, rows in fits.items()}
    causes, tokens_needed = _sure_causes(gaps, tails, expected, planned.format)
    return Diagnosis(
        rollouts=len(rollouts),
        tokens=len(expected),
        gap=float(gaps[_NO_FAULT].mean()),
        format=planned.format,
        expected_gap=float(expected.mean()),
        mismatch=as_json(mismatch(fits[_NO_FAULT], reported)),
        causes=causes,
        tokens_needed=tokens_needed,
    )


def _tokens_to_show(excess: Tensor) -> int:
    """Estimate how many tokens it takes to be sure of this positive mean of paired differences."""
    if len(excess) < 2:
        return _MIN_TOKENS
    return math.ceil((_SIGMAS * excess.std() / excess.mean()) ** 2)


def _sure_causes(
    gaps: dict[Cause, Tensor], tails: Tensor, expected: Tensor, format: str
) -> tuple[list[Cause], int | None]:
    """Return the causes that are sure, and if there are none, any tokens needed to say so."""
    declared = gaps[_NO_FAULT]
    needs = [_MIN_TOKENS]

    def is_sure(excess: Tensor) -> bool:
        needs.append(_tokens_to_show(excess))
        return needs[-1] <= len(declared)

    causes = []
    best = min(gaps, key=lambda cause: gaps[cause].mean())
    if gaps[best].mean() < _BETTER_FIT * declared.mean() and is_sure(declared - gaps[best]):
        causes.append(best)
    else:
        best = _NO_FAULT
    remaining, usual = float(gaps[best].mean()), float(expected.mean())
    if remaining > _EXCESS_GAP * usual + 1e-3 and is_sure(gaps[best] - expected):
        message = (
            f"The mean gap {'would still be' if causes else 'is'} {remaining:.3g}, where "
            f"{format} explains {usual:.3g}. The engine holds other weights than this model's "
            "(a stale or broken sync, or an adapter?), or a coarser format, which --format would "
            "say."
        )
        causes.append(Cause("weights", message))
    causes = causes or _missing_tail(tails)
    if causes or max(needs) <= len(declared):
        return causes, None
    return [], 100 * math.ceil(max(needs) / 100)


def _missing_tail(tails: Tensor) -> list[Cause]:
    """Find truncation that the logprobs hide, from how rarely unlikely tokens were drawn."""
    for mass, (seen, due) in zip(_TAIL_MASSES, tails.tolist(), strict=True):
        if seen < due / 3 and due - seen > _SIGMAS * due**0.5:
            message = (
                f"Only {seen:.0f} tokens come from the least likely {mass:.0%} of the mass, "
                f"where {due:.0f} should. Sampling was truncated, or colder than declared, and "
                "the logprobs do not show it."
            )
            return [Cause("truncation", message)]
    return []
