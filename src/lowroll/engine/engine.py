"""`lowroll.Engine`."""

import secrets
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from lowroll import memory
from lowroll.checkpoint import end_tokens, load_tokenizer, parts_of
from lowroll.engine import sampler
from lowroll.engine.cache import KV_FORMATS, allocate
from lowroll.engine.calibration import Calibration, calibrate
from lowroll.engine.loading import Source, named_tensors
from lowroll.engine.runner import run
from lowroll.engine.sampler import Sample
from lowroll.engine.scheduler import Scheduler, Stats
from lowroll.engine.sequence import Sequence
from lowroll.engine.text import Prompt, Text
from lowroll.errors import LowrollError, check_choice, check_integer, listing
from lowroll.formats import format_name
from lowroll.kernels import PAGE, choose_kernels
from lowroll.model import SwappedModel, Weights
from lowroll.planning import Model, family_of, moe_blocks, needs_of, read_config, skeleton
from lowroll.rollout import Rollout, Sampling, check_rollouts, check_samples


class Engine:
    """Generates rollouts from a model held in low precision.

    A sequence's tokens and logprobs have the same bits whatever shares its batch, however its
    prompt is chunked or cached, and on any number of threads. The engine uses as many threads as
    torch does.

    Args:
        model: a Hub name, a folder or a transformers model.
        format: one of those that `quantize` takes, or `bf16`. By default the model is held as it
            is stored: a quantized checkpoint in its own codes, and any other in BF16.
        activations: how the input of a quantized layer is rounded to its format. `dynamic` (the
            default for FP8) gives each token scales of its own, `static` uses a stored or
            calibrated one, and `none` (the default for 4 bits) leaves the input in fp32.
        calibration: prompts to find static activation scales and FP8 KV scales on.
        progress: called during that with the number of tokens just done.
        keep: more tensors to leave unquantized; see `plan`.
        quantize_router: quantize the routers too, for comparison.
        tokenizer: by default, the one stored with the model.
        device: `cpu`.
        backend: `auto` for the fastest kernels that fit, or `cpu`, `reference` (their slow PyTorch
            twins) or a third party's. A named one runs, or refuses with every reason.
        kv_format: `bf16`, `fp32`, or `fp8` with stored or calibrated scales.
        kv_cache_tokens: the KV cache's size, which also bounds a sequence's length. By default as
            many as fit in 1 GiB, and at least 4,096.
        max_batch_tokens: the most tokens in a step. Longer prompts are prefilled in chunks.
        max_sequences: the most sequences in a step.

    Attributes:
        plan: what is quantized, and why.
        backend: the name of the one in use.
        version: how many times `sync` has replaced the weights.
        calibration: what the latest calibration found, if there was one.
    """

    def __init__(
        self,
        model: Model,
        format: str | None = None,
        *,
        activations: str | None = None,
        calibration: Iterable[Prompt] | None = None,
        progress: Callable[[int], object] | None = None,
        keep: Iterable[str] | None = None,
        quantize_router: bool = False,
        tokenizer: PreTrainedTokenizerBase | None = None,
        device: str | torch.device = "cpu",
        backend: str = "auto",
        kv_format: str = "bf16",
        kv_cache_tokens: int | None = None,
        max_batch_tokens: int = 512,
        max_sequences: int = 128,
    ) -> None:
        format = None if format is None else format_name(format)
        check_choice("kv_format", kv_format, KV_FORMATS)
        check_integer("max_batch_tokens", max_batch_tokens, least=1)
        check_integer("max_sequences", max_sequences, least=1)
        if kv_cache_tokens is not None:
            check_integer("kv_cache_tokens", kv_cache_tokens, least=1)

        config = read_config(model)
        family, stock = family_of(config), skeleton(config)
        source = Source(model, stock, format, activations, keep, quantize_router)
        self.plan, self.version = source.plan, 0
        self.calibration: Calibration | None = None
        blocks = moe_blocks(stock, self.plan, family)
        kernels = choose_kernels(
            backend, needs_of(self.plan, blocks, str(device).partition(":")[0])
        )
        self.backend, self._backend = kernels.name, kernels.base
        self._weights = Weights(self.plan, kernels, fp8_cache=kv_format == "fp8")
        self._model = SwappedModel(stock, family, blocks, self._weights)
        self._weights.scales = source.scales
        self._memory = allocate(
            self._model, self._weights, kv_format, kv_cache_tokens, max_sequences
        )

        tokenizer = load_tokenizer(model) if tokenizer is None else tokenizer
        self._text = Text(tokenizer, config)
        self._end_tokens = end_tokens(model, config, tokenizer)
        self._lock = threading.Lock()
        self._scheduler = Scheduler(self._memory, max_batch_tokens, max_sequences)
        if calibration is None:
            self._check_scales()
        else:
            calibration = self._calibration_ids(calibration)
        self._weights.load(source.parts())
        if calibration is not None:
            self.calibrate(calibration, progress=progress)
        self._check_packing()

    def _check_scales(self) -> None:
        known = self._weights.scales
        if missing := [name for name in self._weights.input_scales if name not in known.inputs]:
            raise LowrollError(
                f"Static activations need scales, and none is stored for {listing(missing, 1)}. "
                "Give prompts to calibrate on (calibration=, --calibration)."
            )
        if len(known.kv) < len(self._weights.kv_scales):
            warnings.warn(
                "No scales are stored for the FP8 KV cache, so it uses 1, and clamps keys and "
                "values to ±448. Give prompts to calibrate on (calibration=, --calibration).",
                stacklevel=3,
            )

    def _calibration_ids(self, prompts: Iterable[Prompt]) -> list[list[int]]:
        if not self._weights.static_scales:
            raise LowrollError(
                "There is nothing to calibrate: that needs static activations or an FP8 KV cache."
            )
        listed = enumerate(_listed(prompts))
        if ids := [self._text.encode(p, 0, f"Calibration prompt {i}") for i, p in listed]:
            return ids
        raise LowrollError("Calibration needs at least one prompt.")

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return self._text.tokenizer

    @property
    def weight_bytes(self) -> int:
        """The memory that the weights take, as the kernels hold them."""
        return self._weights.nbytes

    @property
    def stats(self) -> Stats:
        """Totals of `computed_tokens`, `cached_tokens` and `preemptions`."""
        return self._scheduler.stats

    def generate(
        self,
        prompts: Iterable[Prompt],
        *,
        n: int = 1,
        max_tokens: int = 64,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = 0,
        stop: str | Iterable[str] | None = None,
        ignore_eos: bool = False,
        progress: Callable[[int], object] | None = None,
    ) -> list[Rollout]:
        """Sample from the model. The result is a flat list, a prompt's `n` samples together.

        Args:
            prompts: strings (taken as they are), lists of chat messages, or lists of token ids.
            n: samples for each prompt, which is prefilled once for all of them.
            max_tokens: the most tokens in a sample.
            temperature: divides the logits. 0 is greedy, and reports the model's own logprobs.
            top_p: keep the fewest likeliest tokens that hold this share of the probability.
            top_k: keep this many likeliest tokens, before `top_p`; 0 keeps all.
            seed: with a sample's two indices, it fixes the sample's random numbers. Change it
                between calls for fresh samples, or pass None for a random one.
            stop: strings that end a sample.
            ignore_eos: go on past an end-of-sequence token.
            progress: called after each step with how many of the `max_tokens` of all samples it
                drew or made needless.
        """
        check_samples(n)
        sampling = Sampling(
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=secrets.randbits(63) if seed is None else seed,
            stop=() if stop is None else tuple(_listed(stop)),
            ignore_eos=ignore_eos,
        )
        if sampling.stop:
            self._text.require_tokenizer("A stop string")
        leaders = []
        for index, prompt in enumerate(_listed(prompts)):
            ids = self._text.encode(prompt, max_tokens, f"Prompt {index}")
            self._check_room(len(ids) + max_tokens, f"Prompt {index}")
            leader, *forks = (
                Sample(list(ids), len(ids) - 1, index=(index, i), sampling=sampling)
                for i in range(n)
            )
            leader.forks = list(forks)
            leaders.append(leader)

        rollouts = {}
        with self._serving(leaders):
            while chunks := self._scheduler.schedule():
                logits, settled = run(self._model, self._memory, chunks), 0
                ready = [chunk.sequence for chunk in chunks if chunk.wanted]
                for sample in self._draw(ready, logits):
                    settled += 1
                    if reason := self._finish_reason(sample):
                        settled += max_tokens - len(sample.logprobs)
                        rollouts[sample.index] = self._finish(sample, reason)
                if progress:
                    progress(settled)
        return [rollouts[index] for index in sorted(rollouts)]

    def _draw(self, ready: list[Sequence], logits: Tensor) -> list[Sample]:
        """Give each ready sample a token. A prompt's forks draw their first from its logits."""
        samples, rows = [], []
        for row, sequence in enumerate(ready):
            for sample in (sequence, *self._scheduler.fork(sequence)):
                assert isinstance(sample, Sample)
                samples.append(sample)
                rows.append(row)
        size = self._scheduler.max_sequences
        for start in range(0, len(samples), size):
            part = slice(start, start + size)
            sampler.draw(self._backend, logits[rows[part]], samples[part])
        return samples

    def _finish_reason(self, sample: Sample) -> Literal["stop", "length"] | None:
        sampling = sample.sampling
        if sample.ids[-1] in self._end_tokens and not sampling.ignore_eos:
            return "stop"
        if self._text.reached_stop(sample.drawn, sampling.stop):
            return "stop"
        return "length" if len(sample.logprobs) == sampling.max_tokens else None

    def _finish(self, sample: Sample, reason: Literal["stop", "length"]) -> Rollout:
        rollout = Rollout(
            prompt_ids=sample.ids[: -len(sample.logprobs)],
            token_ids=sample.drawn,
            logprobs=torch.tensor(sample.logprobs, dtype=torch.float32),
            text=self._text.decode(sample.drawn, sample.sampling.stop),
            finish_reason=reason,
            experts=self._memory.experts(sample),
            version=self.version,
            sampling=sample.sampling,
        )
        self._scheduler.finish(sample)
        return rollout

    def evaluate(self, rollouts: Iterable[Rollout]) -> list[tuple[Tensor, Tensor | None]]:
        """Run rollouts, from any engine, through this one.

        Returns for each the logprobs [sampled tokens, vocabulary] that this engine would have
        drawn its tokens from, and the experts that it would have chosen, as in `Rollout.experts`.
        """
        settings, logprobs, experts = {}, {}, {}
        for index, rollout in enumerate(check_rollouts(rollouts, self._text.vocabulary)):
            prompt, count = len(rollout.prompt_ids), len(rollout.token_ids)
            self._text.check_length(prompt, count, f"Rollout {index}")
            self._check_room(prompt + count, f"Rollout {index}")
            sequence = Sequence(rollout.fed_ids, logits_from=prompt - 1)
            settings[sequence] = rollout.sampling
            logprobs[sequence] = list[Tensor]()
        with self._serving(settings):
            while chunks := self._scheduler.schedule():
                split = run(self._model, self._memory, chunks).split(
                    [len(chunk.wanted) for chunk in chunks]
                )
                for chunk, logits in zip(chunks, split, strict=True):
                    sequence = chunk.sequence
                    if len(logits):
                        each = [settings[sequence]] * len(logits)
                        logprobs[sequence].append(sampler.log_softmax(self._backend, logits, each))
                        sequence.logits_from = sequence.computed
                    if sequence.computed == len(sequence.ids):
                        experts[sequence] = self._memory.experts(sequence)
                        self._scheduler.finish(sequence)
        return [(torch.cat(logprobs.pop(sequence)), experts[sequence]) for sequence in settings]

    def calibrate(
        self, prompts: Iterable[Prompt], *, progress: Callable[[int], object] | None = None
    ) -> Calibration:
        """Find the static scales anew, on the present weights. `sync` leaves them as they are."""
        ids = self._calibration_ids(prompts)
        with self._lock:
            self._scheduler.clear()
            self.calibration = calibrate(self._model, self._weights, ids, progress)
            return self.calibration

    def sync(self, policy: nn.Module | Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]) -> int:
        """Replace the weights, quantizing them by the plan, and return their version.

        `policy` is a model, or all of its tensors by their names in memory or on disk. Cached
        prefixes are dropped. If a tensor is missing, unknown, misshapen or not finite, the error
        names it and the old weights still serve.
        """
        tensors = named_tensors(policy)
        memory.require(
            self.plan.bytes_after, "staging the new weights", "Free some, or use a smaller format."
        )
        with self._lock:
            self._scheduler.clear()
            self._weights.load(parts_of(self.plan, tensors))
            self.version += 1
            return self.version

    @contextmanager
    def _serving(self, sequences: Iterable[Sequence]) -> Iterator[None]:
        with self._lock, torch.no_grad():
            try:
                self._scheduler.add(sequences)
                yield
            except BaseException:
                # An interrupted step leaves pages that are listed as cached but were not written.
                self._scheduler.clear()
                raise

    def _check_room(self, tokens: int, what: str) -> None:
        if tokens > (room := self._scheduler.pool.count * PAGE):
            raise LowrollError(
                f"{what} is too long: with its sample it takes {tokens:,} tokens, and the KV cache "
                f"holds {room:,}. Shorten it, lower max_tokens or raise kv_cache_tokens."
            )

    def _check_packing(self) -> None:
        """Refuse a model in which something passes from one packed sequence to the next."""
        vocabulary = self._text.vocabulary
        first, second = (
            Rollout(prompt_ids=[a % vocabulary], token_ids=[b % vocabulary] * 2, logprobs=Tensor())
            for a, b in ((11, 12), (21, 22))
        )
        (packed, _), (alone, _) = self.evaluate([first, second])[1], self.evaluate([second])[0]
        self._scheduler.stats = Stats()
        if not torch.equal(packed, alone):
            raise LowrollError(
                f"Unsupported architecture: this {self.plan.model_type} model gives a sequence "
                "other results when it is packed with another."
            )


def _listed(items: Any) -> Iterable[Any]:
    """One string stands for a list of one."""
    return items if isinstance(items, Iterable) and not isinstance(items, str) else [items]
