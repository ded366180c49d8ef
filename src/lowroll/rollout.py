"""A sampled sequence, and the settings that it was sampled with."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

import torch
from torch import Tensor

from lowroll.errors import LowrollError, check_integer

MAX_SAMPLES = 65_536
MAX_STOPS = 256
MAX_STOP_LENGTH = 4096
MAX_TOP_LOGPROBS = 4096
_TEMPERATURE_RANGE = (1e-6, 1e6)

RUNNING_MODES = ("wait", "abort", "keep")
"""The ways in which a sync may treat running requests, named as vLLM's pause modes."""
FinishReason = Literal["stop", "length", "abort", "max_turns", "error"]

# Older servers and readers do not know these settings, so a document names them only when set.
_NAMED_WHEN_SET = ("stop_token_ids", "include_stop_str_in_output", "min_tokens", "top_logprobs")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The sampling parameters of a rollout. `Engine.generate` describes each field.

    The fields' names are also the keys of requests and of stored rollouts.
    """

    max_tokens: int = 64
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stop_token_ids: tuple[int, ...] = ()
    include_stop_str_in_output: bool = False
    min_tokens: int = 0
    top_logprobs: int = 0

    def __post_init__(self) -> None:
        check_integer("max_tokens", self.max_tokens, least=1)
        check_integer("top_k (0 keeps every token)", self.top_k, least=0, most=2**31)
        check_integer("seed", self.seed, least=0, most=2**64 - 1)
        low, high = _TEMPERATURE_RANGE
        if not isinstance(self.temperature, Real) or not (
            self.temperature == 0 or low <= self.temperature <= high
        ):
            raise LowrollError(
                f"temperature must be 0 (greedy) or from {low:g} to {high:g}, "
                f"not {self.temperature!r}."
            )
        if not isinstance(self.top_p, Real) or not 0 < self.top_p <= 1:
            raise LowrollError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")
        for name in ("skip_special_tokens", "include_stop_str_in_output"):
            if not isinstance(value := getattr(self, name), bool):
                raise LowrollError(f"{name} must be true or false, not {value!r:.40}.")
        check_integer("min_tokens", self.min_tokens, least=0, most=self.max_tokens)
        check_integer("top_logprobs", self.top_logprobs, least=0, most=MAX_TOP_LOGPROBS)
        check_integer("The number of stop tokens", len(self.stop_token_ids), 0, most=MAX_STOPS)
        for token in self.stop_token_ids:
            check_integer("A stop token's id", token, least=0, most=2**31 - 1)
        check_integer("The number of stop strings", len(self.stop), least=0, most=MAX_STOPS)
        for text in self.stop:
            if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_LENGTH:
                raise LowrollError(
                    f"A stop must be a string of 1 to {MAX_STOP_LENGTH} characters, "
                    f"not {text!r:.40}."
                )

    def document(self) -> dict[str, Any]:
        """Return the settings as requests, stored rollouts and `generate` name them."""
        settings = asdict(self).items()
        return {name: value for name, value in settings if value or name not in _NAMED_WHEN_SET}

    @property
    def distribution(self) -> tuple[float, int, float]:
        """The temperature, top-k and top-p of the distribution that logprobs refer to.

        Greedy decoding samples from none, so it reports the model's own.
        """
        if self.temperature == 0:
            return 1.0, 0, 1.0
        return float(self.temperature), int(self.top_k), float(self.top_p)


@dataclass(frozen=True, kw_only=True, eq=False)
class Rollout:
    """One sample for one prompt, or one episode of several turns.

    Attributes:
        prompt_ids: the prompt's tokens.
        token_ids: every sampled token, the one that ended the sample included. An episode's run
            over all its turns and the messages between them, and end with a sampled token.
        logprobs: fp32, one for each of `token_ids`, after temperature and truncation. They are 0
            where `mask` is false.
        text: what the sample adds to the prompt's text, without its stop string; empty with no
            tokenizer. Special tokens are left out, or with `skip_special_tokens=False` only the
            end-of-sequence token that ended it. `include_stop_str_in_output` keeps the stop.
        finish_reason: `stop` at an end-of-sequence token, a stop token or a stop string, `abort` if
            a sync or a pause was told to cut it short, else `length`. An episode may also end with
            `max_turns`, or with `error` if its environment failed.
        experts: int16 [tokens, MoE layers, top_k], best first, for the prompt and the sample
            except its last token, which was never fed to the model. None for a dense model, or
            after an abort.
        version: the weights that it was sampled from; 0 until the first `Engine.sync`.
        later_versions: if a sync was told to keep it running, the index of the first token of each
            later version, and that version.
        sampling: the settings. In an episode they hold for each turn.
        mask: for each of `token_ids`, whether it was sampled. By default all were.
        messages: an episode's whole conversation, its prompt included; otherwise None.
        top_token_ids: with `top_logprobs=K`, the K likeliest tokens at each position, best first:
            int32 [tokens, K].
        top_logprobs: their logprobs, fp32 [tokens, K]. They are -inf where fewer than K tokens
            could be sampled, and where `mask` is false.
        suppressed_ids: the tokens that `min_tokens` kept from being sampled early in each turn.
    """

    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: Tensor
    text: str = ""
    finish_reason: FinishReason = "length"
    experts: Tensor | None = None
    version: int = 0
    later_versions: tuple[tuple[int, int], ...] = ()
    sampling: Sampling = Sampling()
    mask: Tensor = field(default_factory=lambda: torch.ones(0, dtype=torch.bool, device="cpu"))
    messages: list[dict[str, Any]] | None = None
    top_token_ids: Tensor | None = None
    top_logprobs: Tensor | None = None
    suppressed_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        mask = torch.as_tensor(self.mask, dtype=torch.bool, device="cpu")
        # A mask that hides nothing follows the tokens, also through `dataclasses.replace`.
        if mask.shape != (length := len(self.token_ids),):
            if not mask.all():
                raise LowrollError(
                    f"A rollout of {length} tokens has a mask of shape {list(mask.shape)}."
                )
            mask = mask.new_ones(length)
        object.__setattr__(self, "mask", mask)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Give a rollout that an earlier release pickled the fields that it lacks."""
        vars(self).update(vars(Rollout(**state)))

    @property
    def fed_ids(self) -> list[int]:
        """The tokens that the model read: the prompt, and the sample without its last token."""
        return [*self.prompt_ids, *self.token_ids[:-1]]


def turn_spans(rollout: Rollout) -> list[range]:
    """Return where each turn lies in `token_ids`: the runs of sampled tokens."""
    edge = rollout.mask.new_zeros(1)
    changes = rollout.mask.diff(prepend=edge, append=edge).nonzero()[:, 0].tolist()
    return list(map(range, changes[::2], changes[1::2]))


def suppressed_positions(rollout: Rollout) -> Tensor:
    """Mark the `token_ids` that could not be a suppressed id: each turn's first `min_tokens`."""
    marks = torch.zeros_like(rollout.mask)
    if min_tokens := rollout.sampling.min_tokens:
        for turn in turn_spans(rollout):
            marks[turn.start : min(turn.stop, turn.start + min_tokens)] = True
    return marks


def suppress_tokens(logits: Tensor, rows: Tensor, token_ids: Sequence[int]) -> Tensor:
    """Return logits [R, V] with these tokens at -inf in the rows that a bool [R] marks.

    This comes before temperature, top-k and top-p. The logits given are left as they are.
    """
    if not (token_ids and rows.any()):
        return logits
    columns = torch.zeros(logits.shape[1], dtype=torch.bool, device="cpu")
    columns[list(token_ids)] = True
    rows, columns = (marks.to(logits.device, non_blocking=True) for marks in (rows, columns))
    return logits.masked_fill(rows[:, None] & columns, -torch.inf)


def make_sampling(
    *,
    seed: int | None,
    stop: str | Iterable[str] | None,
    stop_token_ids: Iterable[int] | None = None,
    **rest: Any,
) -> Sampling:
    """Build sampling parameters from the arguments of `generate`. A seed of None is random."""
    return Sampling(
        seed=secrets.randbits(63) if seed is None else seed,
        stop=() if stop is None else tuple(as_iterable(stop)),
        stop_token_ids=() if stop_token_ids is None else tuple(as_iterable(stop_token_ids)),
        **rest,
    )


def as_iterable(items: Any) -> Iterable[Any]:
    """Wrap a lone string, or anything that is not iterable, in a list."""
    return items if isinstance(items, Iterable) and not isinstance(items, str) else [items]


def check_num_samples(n: int) -> None:
    """Refuse a number of samples for each prompt that is out of range."""
    check_integer("n", n, least=1, most=MAX_SAMPLES)


def check_token_ids(ids: Sequence[int], vocab_size: int, what: str) -> None:
    """Refuse an empty list, or one with anything but token ids. Errors call it `what`."""
    if len(ids) == 0:
        raise LowrollError(f"{what} is empty.")
    for token in ids:
        is_integer = isinstance(token, Integral) and not isinstance(token, bool)
        if not (is_integer and 0 <= token < vocab_size):
            raise LowrollError(
                f"{what} holds {token!r:.40}, but this model's token ids are the integers from 0 "
                f"to {vocab_size - 1}."
            )


def check_rollouts(rollouts: Iterable[Rollout], vocab_size: int) -> list[Rollout]:
    """Return rollouts as a list, having checked their types and their token ids."""
    given = list(rollouts) if isinstance(rollouts, Iterable) else None
    if given is None or not all(isinstance(rollout, Rollout) for rollout in given):
        raise LowrollError("Expected a list of Rollout objects, as Engine.generate returns.")
    for index, rollout in enumerate(given):
        check_token_ids(rollout.prompt_ids, vocab_size, f"The prompt of rollout {index}")
        check_token_ids(rollout.token_ids, vocab_size, f"The sample of rollout {index}")
        if rollout.suppressed_ids:
            check_token_ids(
                rollout.suppressed_ids, vocab_size, f"suppressed_ids of rollout {index}"
            )
    return given
