"""Sampling from a vLLM server."""

import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from lowroll.checkpoint import load_tokenizer, read_eos_token_ids
from lowroll.errors import LowrollError
from lowroll.planning import fetch, read_config
from lowroll.remote.base import GenerateRequest
from lowroll.remote.external.client import ExternalEngine, logprobs_tensor
from lowroll.remote.http import NotFound, retry
from lowroll.remote.lowroll_server import decode_experts
from lowroll.remote.top_logprobs import completion_pairs, completion_settings, with_top_logprobs
from lowroll.remote.vllm.adapters import ServedAdapter
from lowroll.remote.vllm.updater import VllmUpdater
from lowroll.rollout import Rollout, Sampling

# A model's generation_config.json would otherwise fill these in.
_NEUTRAL = {"repetition_penalty": 1.0, "presence_penalty": 0, "frequency_penalty": 0, "min_p": 0}
_LOGPROB_FLOOR = -9999.0  # which vLLM sends for -inf


class VllmClient(ExternalEngine):
    """A client for vLLM."""

    @cached_property
    def _updater(self) -> VllmUpdater:
        return VllmUpdater(self._http, self._served, self._options, self._trial_logprobs)

    @property
    def _config(self) -> dict[str, Any]:
        return self._updater.config

    @cached_property
    def _settings(self) -> dict[str, Any]:
        model_config = self._config.get("model_config", {})
        dtype = str(model_config.get("dtype", "as stored")).split(".")[-1]
        return {
            "model": self._card.get("root") or self._card["id"],
            "format": f"{model_config.get('quantization') or dtype} in vLLM",
            "kv": self._config.get("cache_config", {}).get("cache_dtype"),
        }

    @cached_property
    def _eos_token_ids(self) -> frozenset[int]:
        """The tokens that end vLLM's samples. No route tells, so they are read as it reads them."""
        path = self._model_path
        try:
            config, tokenizer = read_config(path), load_tokenizer(path)
        except LowrollError as error:
            raise LowrollError(
                "min_tokens needs the served checkpoint's files, to tell which tokens vLLM rules "
                f"out. Give their path as model=. {error}"
            ) from error
        # config.json counts only where there is no generation_config.json.
        if fetch(path, "generation_config.json"):
            config = PreTrainedConfig()
        return read_eos_token_ids(path, config, tokenizer)

    def _suppressed_ids(self, sampling: Sampling) -> tuple[int, ...]:
        if not sampling.min_tokens:
            return ()
        with self._checkpoint_lock:  # or each of the first requests' threads would read the files
            return tuple(sorted(self._eos_token_ids.union(sampling.stop_token_ids)))

    def _check_sampling(self, sampling: Sampling) -> None:
        mode = self._config.get("model_config", {}).get("logprobs_mode")
        samples_raw_logits = sampling.distribution == (1, 0, 1) and not sampling.min_tokens
        if mode == "processed_logprobs" or (samples_raw_logits and mode in (None, "raw_logprobs")):
            return
        remedy = "--logprobs-mode processed_logprobs"
        if mode is not None:
            raise LowrollError(
                f"{self._http.url} reports {mode}, which are not the logprobs that these settings "
                f"sample from (temperature, top_k, top_p, min_tokens). Start it with {remedy}."
            )
        warnings.warn(
            f"{self._http.url} does not tell its settings. Its logprobs are those that were "
            f"sampled from only if it was started with {remedy}.",
            stacklevel=1,
        )

    def _adapt_chat(self, body: dict[str, Any]) -> dict[str, Any]:
        # vLLM rewrites the schemas in `tools`, but hands a template's variables on untouched.
        if "tools" not in body:
            return body
        variables = body.get("chat_template_kwargs", {}) | {"tools": body["tools"]}
        return body | {"tools": None, "chat_template_kwargs": variables}

    def _model_name(self, adapter: ServedAdapter | None) -> str:
        return adapter.name if adapter else self._card["id"]

    def _complete(
        self, ids: list[int], headers: dict[str, str] | None, **settings: Any
    ) -> list[dict[str, Any]]:
        """Post one prompt to /v1/completions, and return its choices in order."""
        body = {"prompt": ids, "return_token_ids": True}
        choices = self._http.post("/v1/completions", body | _NEUTRAL | settings, headers)["choices"]
        return sorted(choices, key=lambda choice: choice["index"])

    def _sample_prompt(self, request: GenerateRequest, index: int) -> list[Rollout]:
        while True:
            adapter = self._updater.adapter
            try:
                return super()._sample_prompt(request, index)
            except NotFound:  # Another connection may have replaced the adapters.
                self._refresh()
                if self._updater.adapter == adapter:
                    raise

    def _sample(self, ids: list[int], seed: int, n: int, sampling: Sampling) -> list[Rollout]:
        suppressed_ids = self._suppressed_ids(sampling)
        settings = completion_settings(sampling)
        settings |= {"seed": seed, "spaces_between_special_tokens": False}
        adapter = self._updater.adapter
        model = self._model_name(adapter)
        choices = self._complete(ids, None, **settings, model=model, n=n)
        if not choices[0].get("routed_experts"):
            remedy = "For an MoE on GPUs, start it with --enable-return-routed-experts."
            self._warn_no_experts(remedy)
        version = adapter.version if adapter else 0
        rollouts = (self._to_rollout(ids, choice, sampling.top_logprobs) for choice in choices)
        return [replace(each, version=version, suppressed_ids=suppressed_ids) for each in rollouts]

    def _to_rollout(self, ids: list[int], choice: dict[str, Any], num_top: int) -> Rollout:
        experts = decode_experts(choice.get("routed_experts"))
        rollout = Rollout(
            prompt_ids=list(ids),
            token_ids=choice["token_ids"],
            logprobs=logprobs_tensor(choice["logprobs"]["token_logprobs"]),
            text=choice["text"],
            finish_reason=choice["finish_reason"],
            experts=None if experts is None else self._drop_dense_layers(experts),
        )
        if not num_top:
            return rollout
        rows = [completion_pairs(row, _LOGPROB_FLOOR) for row in choice["logprobs"]["top_logprobs"]]
        return with_top_logprobs(rollout, rows, num_top)

    def _prompt_logprobs(self, ids: list[int], replica: int = 0) -> Tensor:
        return self._logprobs_of(self._model_name(self._updater.adapter), ids, replica)

    def _trial_logprobs(self, model: str, ids: list[int], replica: int) -> Tensor:
        with self._translate_parse_errors():
            return retry(lambda: self._logprobs_of(model, ids, replica))

    def _logprobs_of(self, model: str, ids: list[int], replica: int) -> Tensor:
        headers = {"X-data-parallel-rank": str(replica)} if self._updater.replicas > 1 else None
        settings = {"model": model, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        (choice,) = self._complete(ids, headers, **settings)
        rows = zip(ids[1:], choice["prompt_logprobs"][1:], strict=True)
        return logprobs_tensor(row[str(token)]["logprob"] for token, row in rows)
