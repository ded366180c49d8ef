"""llama.cpp and its fork ik_llama.cpp at their best settings, driven through their C APIs."""

import ctypes
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

import lowroll
from lowroll.engine.sampler import log_softmax
from lowroll.kernels import load_backend

from engines import Sample, Setup, shared_length
from gguf_files import path_of
from harness import THREADS

BATCH = 2048
SEQUENCES = 64
CELLS = 9216
"""The most tokens in the KV cache. Each sequence attends to all of it through a mask, so long
rollouts are faster when their prompts take turns."""

_SILENCE = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *_: None)


class GgmlEngine:
    """Samples with either library. Our kernel draws the tokens.

    As in lowroll, a prompt is computed once for its samples, and a common start once for all.

    Args:
        api: the library's binding.
        setup: whose options are fields of the model's or the context's parameters, or `cells`.
        loading: the model's parameters.
        settings: the context's parameters.
    """

    clear: Callable[[], None]

    def __init__(self, api: ModuleType, setup: Setup, loading: Any, settings: Any) -> None:
        torch.set_num_threads(1)  # the library's own threads spin on both cores
        options = dict(setup.options)
        self.cells = settings.n_ctx = min(setup.capacity, options.pop("cells", CELLS))
        settings.n_batch = BATCH
        settings.n_seq_max = SEQUENCES
        settings.n_threads = settings.n_threads_batch = THREADS
        for name, value in options.items():
            owners = [each for each in (loading, settings) if hasattr(each, name)]
            assert owners, f"{api.__name__} has no parameter {name}"
            for owner in owners:
                setattr(owner, name, value)
        api.llama_backend_init()
        weights = api.llama_model_load_from_file(bytes(path_of(setup.model, setup.format)), loading)
        assert weights, "the model did not load"
        self.api = api
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(weights))
        self.context = api.llama_init_from_model(weights, settings)
        self.batch = api.llama_batch_init(BATCH, 0, SEQUENCES)
        self.backend = load_backend("cpu")

    def decode(self, rows: list[tuple[int, int, range, bool]]) -> Tensor:
        """Run one batch, whose rows are (token, position, sequences, needs_logits)."""
        batch = self.batch
        batch.n_tokens = len(rows)
        for i, (token, position, sequences, needs_logits) in enumerate(rows):
            batch.token[i] = token
            batch.pos[i] = position
            batch.logits[i] = needs_logits
            batch.n_seq_id[i] = len(sequences)
            for j, sequence in enumerate(sequences):
                batch.seq_id[i][j] = sequence
        assert not self.api.llama_decode(self.context, batch)
        wanted = [i for i, row in enumerate(rows) if row[3]]
        first = self.api.llama_get_logits_ith(self.context, wanted[0])
        return torch.from_numpy(np.ctypeslib.as_array(first, (len(wanted), self.vocabulary)))

    def sample(self, prompts: list[list[int]], n: int, tokens: int) -> list[Sample]:
        if len(prompts) > 1 and sum(len(each) + n * tokens for each in prompts) > self.cells:
            halves = prompts[: len(prompts) // 2], prompts[len(prompts) // 2 :]
            return [sample for half in halves for sample in self.sample(half, n, tokens)]
        self.clear()
        shared = shared_length(prompts)
        everyone = range(len(prompts) * n)
        rows = [(token, i, everyone, False) for i, token in enumerate(prompts[0][:shared])]
        rows += [
            (token, position, range(i * n, (i + 1) * n), position == len(prompt) - 1)
            for i, prompt in enumerate(prompts)
            for position, token in enumerate(prompt[shared:], shared)
        ]
        logits = self.decode(rows).repeat_interleave(n, 0)
        drawn = []
        values = []
        for step in range(tokens):
            if step:
                latest = enumerate(drawn[-1].tolist())
                logits = self.decode(
                    [(t, len(prompts[i // n]) + step - 1, range(i, i + 1), True) for i, t in latest]
                )
            logprobs = log_softmax(self.backend, logits, [lowroll.Sampling()] * len(logits))
            uniforms = torch.rand(len(logits), dtype=torch.float64)
            drawn.append(self.backend.sample(logprobs, uniforms))
            values.append(logprobs.gather(1, drawn[-1][:, None]))
        return list(zip(torch.stack(drawn, 1).tolist(), torch.cat(values, 1).tolist(), strict=True))

    def score(self, prompt: list[int], answer: list[int]) -> Tensor:
        self.clear()
        ids = enumerate(prompt + answer[:-1])
        return self.decode([(t, i, range(1), i >= len(prompt) - 1) for i, t in ids]).log_softmax(-1)


class LlamaCpp(GgmlEngine):
    def __init__(self, setup: Setup) -> None:
        import llama_cpp as api

        api.llama_log_set(_SILENCE, None)
        loading = api.llama_model_default_params()
        loading.load_mode = api.LLAMA_LOAD_MODE_NONE  # mapped pages would be read in while timed
        settings = api.llama_context_default_params()
        settings.kv_unified = True
        settings.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED
        super().__init__(api, setup, loading, settings)
        self.clear = partial(api.llama_memory_clear, api.llama_get_memory(self.context), False)


def granite_overrides(config: PreTrainedConfig) -> dict[str, float]:
    """Restate Granite without its residual and attention multipliers, for the same weights.

    ik_llama.cpp multiplies the whole residual stream where it should multiply a branch. Dividing
    the embeddings by that multiplier instead scales the stream throughout, which each RMSNorm
    undoes once its epsilon is scaled too. The caller moves attention's multiplier into RoPE.
    """
    residual = config.residual_multiplier
    return {
        "residual_scale": 0.0,  # which leaves the operation out of the graph
        "attention.scale": 0.0,
        "embedding_scale": config.embedding_multiplier / residual,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps / residual**2,
    }


class IkLlamaCpp(GgmlEngine):
    """Flash attention, fused experts and the reuse of graphs are its defaults."""

    def __init__(self, setup: Setup) -> None:
        from ik_llama_cpp import _ctypes_api as api

        api._lib.llama_log_set(_SILENCE, None)
        loading = api.llama_model_default_params()
        loading.use_mmap = False
        loading.repack_tensors = True
        loading.merge_qkv = True
        settings = api.llama_context_default_params()
        config = AutoConfig.from_pretrained(setup.model)
        if config.model_type.startswith("granite"):
            values = granite_overrides(config)
            overrides = (api.llama_model_kv_override * (len(values) + 1))()  # an empty key ends it
            for override, (key, value) in zip(overrides, values.items(), strict=False):
                override.tag = 1  # a float
                override.key = f"{config.model_type}.{key}".encode()
                override.value.val_f64 = value
            loading.kv_overrides = overrides
            # This multiplies both queries and keys, beside the usual 1/sqrt(head_dim).
            head_dim = config.hidden_size // config.num_attention_heads
            settings.yarn_attn_factor = (config.attention_multiplier * head_dim**0.5) ** 0.5
        super().__init__(api, setup, loading, settings)
        # Unlike llama_kv_cache_clear, this spends no time on zeroing the memory.
        context = ctypes.c_void_p(self.context)
        self.clear = partial(api._lib.llama_kv_cache_seq_rm, context, -1, -1, -1)
