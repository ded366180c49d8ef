"""The public `lowroll.Engine`, which loads a model and drives an `EngineCore`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from lowroll.chat import ChatOptions, Tool
from lowroll.checkpoint import load_tokenizer, read_eos_token_ids
from lowroll.engine.budget import MemoryBudget, is_shared
from lowroll.engine.calibration import Calibration, calibrate
from lowroll.engine.core import ASLEEP, EngineCore
from lowroll.engine.loading import ModelLoader
from lowroll.engine.prompts import list_prompts
from lowroll.engine.requests import ControlRequest
from lowroll.engine.scheduler import Stats
from lowroll.engine.text import Prompt, TextProcessor
from lowroll.errors import LowrollError, check_choice, check_integer, short_list
from lowroll.kernels import KV_FORMATS
from lowroll.model import ModelWeights, build_model, check_layers, empty_weights
from lowroll.planning import Format, Model, Precision, moe_blocks, resolve_format, unwrap_model
from lowroll.rollout import Rollout, make_sampling
from lowroll.sync import FolderWatcher
from lowroll.utils import memory
from lowroll.utils.handles import Handle
from lowroll.utils.isolation import isolated, warn
from lowroll.utils.progress import Advance, ignore_progress
from lowroll.weights import Policy
from lowroll.weights.merge_error import RoundingLoss

_LOAD_REMEDY = "Lower kv_cache_tokens, or choose a smaller model or format."


class Engine(Handle):
    """Generates rollouts from a model held in low precision.

    A sequence's tokens and logprobs have the same bits whatever shares its batch, however its
    prompt is chunked or cached, and on any number of threads. The engine uses as many threads as
    torch does. Several threads may call it at once, and their requests share each step.

    Args:
        model: a Hub name, a folder, or a transformers model, which PEFT may wrap.
        format: one of those that `quantize` takes, or `bf16`; or a plan, or its file. By default
            the model is held as it is stored: a quantized checkpoint in its own codes, and any
            other in BF16.
        adapter: a LoRA adapter in PEFT's layout: a folder, a Hub name, a run or a checkpoint.
            It is applied unmerged, on any base. One that `lowroll train` trained merged is merged
            in fp32 before quantizing, as it was then.
        activations: how the input of a quantized layer is quantized. `dynamic` (the default for
            8 bits) gives each token scales of its own, `static` uses a stored or calibrated one,
            and `none` (the default for 4 bits) leaves the input in fp32. `int8` rounds the input
            of a 4-bit layer to 8-bit integers, which is the fast choice on a CPU.
        calibration: prompts to find static activation scales and FP8 KV scales on.
        progress: called during calibration with the number of tokens just done.
        keep: more tensors to leave unquantized; see `plan`.
        quantize_router: quantize the routers too, for comparison.
        quantize_head: hold the LM head in `int8`, whatever the format of the rest. An embedding
            that is tied to it is read from the same copy.
        tokenizer: by default, the one stored with the model.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.
        backend: `auto` for the fastest kernels that fit, or `cpu`, `triton`, `reference` (slow,
            in plain PyTorch) or a third party's. A named one runs, or refuses with every reason.
        kv_format: `bf16`, `fp32`, or `fp8` with stored or calibrated scales.
        kv_cache_tokens: the KV cache's size, which also bounds a sequence's length. By default it
            takes 1 GiB on the CPU. On a GPU it takes what the weights and a step leave free, or a
            third of that if `model` is a module or the GPU is already in use.
        max_batch_tokens: the most tokens in a step. Longer prompts are prefilled in chunks.
        max_sequences: the most sequences in a step.

    Attributes:
        plan: what is quantized, and why.
        backend: the name of the backend in use.
        device: where it runs.
        calibration: what the latest calibration found, if there was one.
    """

    _not_copyable = (
        "An Engine cannot be pickled or copied, as it holds compiled kernels and locks. "
        "Threads can share one. In another process, build one from the same model and format, "
        "or serve it and use lowroll.connect."
    )

    @isolated()
    @memory.translate_out_of_memory("loading the model", _LOAD_REMEDY)
    def __init__(
        self,
        model: Model,
        format: Format | None = None,
        *,
        adapter: str | os.PathLike[str] | None = None,
        activations: str | None = None,
        calibration: Iterable[Prompt] | None = None,
        progress: Advance | None = None,
        keep: Iterable[str] | None = None,
        quantize_router: bool = False,
        quantize_head: bool = False,
        tokenizer: PreTrainedTokenizerBase | None = None,
        device: str | torch.device = "cpu",
        backend: str = "auto",
        kv_format: str = "bf16",
        kv_cache_tokens: int | None = None,
        max_batch_tokens: int = 512,
        max_sequences: int = 128,
    ) -> None:
        precision = Precision(
            "bf16" if format is None else resolve_format(format),
            activations=activations,
            keep=keep,
            quantize_router=quantize_router,
            quantize_head=quantize_head,
            kv_format=kv_format,
        )
        check_choice("kv_format", kv_format, KV_FORMATS)
        check_integer("max_batch_tokens", max_batch_tokens, least=1)
        check_integer("max_sequences", max_sequences, least=1)
        if kv_cache_tokens is not None:
            check_integer("kv_cache_tokens", kv_cache_tokens, least=1)

        loader = ModelLoader(model, adapter, precision, as_stored=format is None)
        blocks = moe_blocks(loader.hf_model, loader.plan)
        weights = empty_weights(loader.hf_model, loader.plan, backend, device, kv_format, blocks)
        inference_model = build_model(loader.hf_model, weights, blocks)
        check_layers(loader.config, loader.plan, blocks)
        inference_model.fuse_layers(weights)
        weights.scales = loader.scales
        budget = MemoryBudget(
            inference_model, weights, kv_cache_tokens, max_batch_tokens, max_sequences
        )
        memory.release(weights.device)
        # A model that is given as a module is likely to be trained beside the engine.
        shared = isinstance(model, nn.Module) or is_shared(weights.device)
        budget.cache_size(loader.plan.bytes_after, shared)  # refuses a model that cannot fit

        model = unwrap_model(model) if isinstance(model, nn.Module) else model
        tokenizer = load_tokenizer(model) if tokenizer is None else tokenizer
        text = TextProcessor(
            tokenizer, loader.config, read_eos_token_ids(model, loader.config, tokenizer)
        )

        # All that can be refused cheaply is checked before the weights are read.
        if calibration is None:
            _check_stored_scales(weights)
        else:
            calibration = _calibration_ids(weights, text, calibration)
        rounding_loss = RoundingLoss()
        weights.stage(loader.shards(rounding_loss))()  # swapped in at once
        if loader.lora:
            weights.stage_adapters(loader.lora)()

        memory.release(weights.device)
        self._core = EngineCore(
            inference_model, weights, budget, budget.allocate_cache(shared=shared), text
        )
        self._core.receiver.rounding_loss = rounding_loss  # which warns only once
        weights.is_pinned = self._core.runner.graphs is not None
        weights.reserve_bytes = budget.reserve_bytes
        self.plan = loader.plan
        self.backend = weights.kernels.name
        self.device = weights.device
        self.calibration: Calibration | None = None
        if calibration is not None:
            self.calibrate(calibration, progress=progress)
        self._check_batch_invariance()

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The tokenizer. An engine that has none takes only token ids."""
        return self._core.text.tokenizer

    @property
    def version(self) -> int:
        """The number of times that the weights have been replaced."""
        return self._core.receiver.version

    @property
    def weight_bytes(self) -> int:
        """The memory that the weights take, as the kernels hold them."""
        return self._core.weights.nbytes

    @property
    def stats(self) -> Stats:
        """Totals of `computed_tokens`, `cached_tokens` and `preemptions`."""
        return self._core.scheduler.stats

    @isolated()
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
        skip_special_tokens: bool = True,
        stop_token_ids: Iterable[int] | None = None,
        include_stop_str_in_output: bool = False,
        min_tokens: int = 0,
        top_logprobs: int = 0,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        first_prompt_index: int = 0,
        progress: Advance | None = None,
        finished: Callable[[int, Rollout], object] | None = None,
    ) -> list[Rollout]:
        """Sample from the model. The result is a flat list, a prompt's `n` samples together.

        Args:
            prompts: strings (taken as they are), lists of chat messages, or lists of token ids;
                or a tokenizer's output, whose padding is dropped.
            n: samples for each prompt, which is prefilled once for all of them.
            max_tokens: the most tokens in a sample.
            temperature: divides the logits. 0 is greedy, and reports the model's own logprobs.
            top_p: keep the fewest likeliest tokens that hold this share of the probability.
            top_k: keep this many likeliest tokens, before `top_p`; 0 keeps all.
            seed: with a sample's two indices, it fixes the sample's random numbers. Change it
                between calls for fresh samples, or pass None for a random one.
            stop: strings that end a sample.
            ignore_eos: go on past an end-of-sequence token.
            skip_special_tokens: leave them out of `Rollout.text`. The end-of-sequence token that
                ended a sample is left out either way.
            stop_token_ids: further tokens that end a sample, even with `ignore_eos`. Such a token
                is the last of `token_ids`, and is left out of the text.
            include_stop_str_in_output: keep the stop string or token that ended a sample in its
                text. A special token is still subject to `skip_special_tokens`.
            min_tokens: for this many tokens no stop string counts, and the end-of-sequence and stop
                tokens have probability 0. The logprobs are those of that distribution.
            top_logprobs: record this many of the likeliest tokens at each position, in
                `Rollout.top_token_ids` and `Rollout.top_logprobs`.
            tools: for the chat template: JSON schemas, or functions with type hints and docstrings.
            chat_template_kwargs: the chat template's own variables, such as `enable_thinking`.
            continue_final_message: where a chat ends with an assistant message, continue that.
            first_prompt_index: where these prompts begin in a longer list. Engines that each take
                a part of it then sample what one would.
            progress: called after each step with the tokens that it sampled. A sample that ends
                early adds the rest of its `max_tokens`, so the total is known beforehand.
            finished: called with a rollout's index in the result and the rollout, once it ends.
        """
        sampling = make_sampling(
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=seed,
            stop=stop,
            ignore_eos=ignore_eos,
            skip_special_tokens=skip_special_tokens,
            stop_token_ids=stop_token_ids,
            include_stop_str_in_output=include_stop_str_in_output,
            min_tokens=min_tokens,
            top_logprobs=top_logprobs,
        )
        chat = ChatOptions(
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            continue_final_message=continue_final_message,
        )
        check_integer("first_prompt_index", first_prompt_index, least=0)
        request = self._core.processor.generation_request(
            list_prompts(prompts, chat), n, sampling, first_prompt_index, chat=chat
        )
        num_tokens = num_finished = 0  # reported so far
        with closing(self._core.steps(request)) as steps:
            for _ in steps:
                # Another thread may be running the next step, so each is read once.
                new_tokens = request.num_tokens_done - num_tokens
                newly_finished = request.finished[num_finished:]
                num_tokens += new_tokens
                num_finished += len(newly_finished)
                if progress:
                    progress(new_tokens)
                if finished:
                    for sample in newly_finished:
                        prompt_index, sample_index = sample.index
                        index = (prompt_index - first_prompt_index) * n + sample_index
                        finished(index, sample.result)
        return [sample.result for sample in request.samples]

    @isolated()
    def evaluate(self, rollouts: Iterable[Rollout]) -> list[tuple[Tensor, Tensor | None]]:
        """Run rollouts, from any engine, through this one.

        Returns for each the logprobs [sampled tokens, vocabulary] that this engine would have
        sampled its tokens from, and the experts that it would have chosen, as in `Rollout.experts`.
        """
        request, logprobs = self._core.processor.evaluation_request(rollouts)
        self._core.run(request)
        results = [sample.result for sample in request.samples]
        if any(result.finish_reason == "abort" for result in results):
            raise LowrollError("A sync aborted the evaluation.")
        return [(rows, result.experts) for rows, result in zip(logprobs, results, strict=True)]

    @isolated()
    def calibrate(
        self, prompts: Iterable[Prompt], *, progress: Advance | None = None
    ) -> Calibration:
        """Find the static scales anew, on the present weights. `sync` leaves them as they are."""
        core = self._core
        ids = _calibration_ids(core.weights, core.text, prompts)

        @memory.translate_out_of_memory("calibrating", "Lower kv_cache_tokens, or shorten prompts.")
        def action() -> None:
            if core.is_asleep:
                raise LowrollError(ASLEEP)
            self.calibration = calibrate(core.model, core.weights, ids, progress or ignore_progress)
            core.clear_graphs()

        core.run(ControlRequest(action=action))
        assert self.calibration
        return self.calibration

    @isolated()
    def sync(self, policy: Policy, *, running: str = "wait") -> int:
        """Replace the weights, quantizing them by the plan, and return their version.

        If a tensor is missing, unknown, misshapen or not finite, the error names it and the old
        weights still serve. Cached prefixes are dropped. The new weights are staged on the host if
        a GPU has no room for a second copy, or the engine is asleep.

        Args:
            policy: a model, or all of its tensors by their names in memory or on disk. It may be
                wrapped by DDP, `torch.compile` or PEFT, and its tensors may be DTensors.
            running: what becomes of other threads' requests: `wait` lets them finish on the old
                weights, `abort` ends them, and `keep` lets them go on with the new.
        """
        return self._core.receiver.sync(policy, running)

    @isolated()
    def sleep(self) -> None:
        """Lend the device's memory: move the weights to the host, and free the cache and graphs.

        Other threads' requests and syncs that have begun finish first. Until `wake`, the engine
        takes syncs and refuses to generate. Calling this again does nothing.
        """
        self._core.sleep()

    @isolated()
    def wake(self) -> None:
        """Undo `sleep`, with the latest weights, their version and the calibrated scales.

        Unless `kv_cache_tokens` was given, the cache on a GPU takes what is free now. If the engine
        does not fit, the error says so and it stays asleep. Calling this again does nothing.
        """
        self._core.wake()

    def trim(self) -> None:
        """Free the spare copy of the weights in host memory, which the next sync would fill."""
        self._core.receiver.trim()

    def watch(self, folder: str | os.PathLike[str]) -> FolderWatcher:
        """Take updates from `lowroll.connect(folder).sync`, until the result is closed."""
        return FolderWatcher(self._core.receiver, folder)

    def _check_batch_invariance(self) -> None:
        """Refuse a model in which something passes from one packed sequence to the next."""
        vocab_size = self._core.text.vocab_size
        first, second = (
            Rollout(prompt_ids=[a % vocab_size], token_ids=[b % vocab_size] * 2, logprobs=Tensor())
            for a, b in ((11, 12), (21, 22))
        )
        packed, _ = self.evaluate([first, second])[1]
        alone, _ = self.evaluate([second])[0]
        self._core.scheduler.stats = Stats()  # the check is no part of the caller's totals
        if not torch.equal(packed, alone):
            raise LowrollError(
                f"Unsupported architecture: this {self.plan.model_type} model gives a sequence "
                "other results when it is packed with another."
            )


def _calibration_ids(
    weights: ModelWeights, text: TextProcessor, prompts: Iterable[Prompt]
) -> list[list[int]]:
    """Encode calibration's prompts, and refuse if there is no scale to find or no prompt."""
    if not weights.static_scales:
        raise LowrollError(
            "There is nothing to calibrate: that needs static activations or an FP8 KV cache."
        )
    numbered = enumerate(list_prompts(prompts))
    if ids := [text.encode(prompt, 0, f"Calibration prompt {i}") for i, prompt in numbered]:
        return ids
    raise LowrollError("Calibration needs at least one prompt.")


def _check_stored_scales(weights: ModelWeights) -> None:
    """Refuse static activations that have no scales, and warn of an FP8 cache that has none."""
    stored = weights.scales
    if missing := [name for name in weights.input_scales if name not in stored.inputs]:
        raise LowrollError(
            f"Static activations need scales, and none is stored for {short_list(missing, 1)}. "
            "Give prompts to calibrate on (calibration=, --calibration)."
        )
    if len(stored.kv) < len(weights.kv_scales):
        warn(
            "No scales are stored for the FP8 KV cache, so it uses 1, and clamps keys and "
            "values to ±448. Give prompts to calibrate on (calibration=, --calibration)."
        )


def core_of(engine: Engine) -> EngineCore:
    """Return the core behind an engine, which is no part of the public interface."""
    return engine._core
