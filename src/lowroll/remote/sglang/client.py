"""Sampling from an SGLang server."""

import base64
import warnings
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowroll.errors import LowrollError
from lowroll.remote.external.client import ExternalEngine, derive_seed, logprobs_tensor
from lowroll.remote.sglang.updater import SglangUpdater
from lowroll.remote.top_logprobs import with_top_logprobs
from lowroll.rollout import Rollout, Sampling


class SglangClient(ExternalEngine):
    """A client for SGLang."""

    @cached_property
    def _updater(self) -> SglangUpdater:
        return SglangUpdater(self._http, self._served, self._options)

    @property
    def _info(self) -> dict[str, Any]:
        return self._updater.info

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return {
            "model": self._http.fetch("/model_info")["model_path"],
            "format": f"{self._info.get('quantization') or 'as stored'} in SGLang",
            "kv": self._info.get("kv_cache_dtype"),
        }

    @property
    def max_model_len(self) -> int | None:
        # SGLang refuses a prompt that leaves less than a few tokens of its context or its cache.
        return self._info.get("max_req_input_len") or super().max_model_len

    def _check_sampling(self, sampling: Sampling) -> None:
        _, top_k, top_p = sampling.distribution
        if top_k != 0 or top_p != 1:
            raise LowrollError(
                f"{self._http.url} is SGLang, whose logprobs leave out top-k and top-p, so they "
                "would not be those that were sampled from. Use top_k=0 and top_p=1."
            )
        if sampling.min_tokens:
            raise LowrollError(
                f"{self._http.url} is SGLang, which does not tell which tokens min_tokens rules "
                "out, so the trainer could not score them as they were sampled. Use min_tokens=0."
            )
        if sampling.stop_token_ids and sampling.ignore_eos:
            raise LowrollError(
                f"{self._http.url} is SGLang, in which ignore_eos also ignores stop_token_ids. "
                "Use only one of them."
            )
        if not self._info.get("enable_return_routed_experts"):
            self._warn_no_experts("For an MoE, start it with --enable-return-routed-experts.")

    def _adapt_chat(self, body: dict[str, Any]) -> dict[str, Any]:
        functions = (tool.get("function") for tool in body.get("tools", ()))
        if any(isinstance(function, dict) and "return" in function for function in functions):
            warnings.warn(
                f"{self._http.url} is SGLang, which leaves what a tool returns out of the prompt. "
                "To keep it, apply the chat template here and pass token ids.",
                stacklevel=1,
            )
        # Without this, SGLang gives a final assistant message to the user. It continues one by
        # appending the content to the generation prompt, so it needs this then too.
        return body | {"add_generation_prompt": True}

    def _sample(self, ids: list[int], seed: int, n: int, sampling: Sampling) -> list[Rollout]:
        params = {
            "max_new_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_k": -1,
            "top_p": 1.0,
            "repetition_penalty": 1.0,
            "stop": list(sampling.stop) or None,
            "stop_token_ids": list(sampling.stop_token_ids) or None,
            "no_stop_trim": sampling.include_stop_str_in_output,
            "ignore_eos": sampling.ignore_eos,
            "skip_special_tokens": sampling.skip_special_tokens,
            "spaces_between_special_tokens": False,
        }
        body = {
            "input_ids": [ids] * n,
            "sampling_params": [params | {"sampling_seed": derive_seed(seed, i)} for i in range(n)],
            "return_logprob": True,
            "top_logprobs_num": sampling.top_logprobs,
            "return_routed_experts": bool(self._info.get("enable_return_routed_experts")),
        }
        outputs = self._http.post("/generate", body)
        return [self._to_rollout(ids, output, sampling.top_logprobs) for output in outputs]

    def _to_rollout(self, ids: list[int], output: dict[str, Any], num_top: int) -> Rollout:
        meta_info = output["meta_info"]
        sampled = meta_info["output_token_logprobs"]  # a logprob, an id and a text for each token
        experts = None
        if encoded := meta_info.get("routed_experts"):
            flat = torch.from_numpy(np.frombuffer(base64.b64decode(encoded), np.int32).copy())
            experts = self._drop_dense_layers(flat.view(len(ids) + len(sampled) - 1, -1))
        rollout = Rollout(
            prompt_ids=list(ids),
            token_ids=[token for _, token, _ in sampled],
            logprobs=logprobs_tensor(logprob for logprob, _, _ in sampled),
            text=output["text"],
            finish_reason=meta_info["finish_reason"]["type"],
            experts=experts,
        )
        if not num_top:
            return rollout
        rows = [
            [(token, logprob) for logprob, token, _ in row if logprob is not None]
            for row in meta_info["output_top_logprobs"]
        ]
        return with_top_logprobs(rollout, rows, num_top)

    def _prompt_logprobs(self, ids: list[int], replica: int = 0) -> Tensor:
        body = {"input_ids": ids, "return_logprob": True, "logprob_start_len": 0}
        body["sampling_params"] = {"max_new_tokens": 1, "temperature": 0}
        if self._updater.replicas > 1:
            body["routed_dp_rank"] = replica
        scored = self._http.post("/generate", body)["meta_info"]["input_token_logprobs"]
        return logprobs_tensor(logprob for logprob, _, _ in scored[1:])
