"""A vLLM server. All but sampling needs its VLLM_SERVER_DEV_MODE=1."""

import base64
import tempfile
import warnings
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowroll.compat.launch import VLLM_BACKEND, VLLM_WORKER
from lowroll.errors import LowrollError
from lowroll.planning import Plan
from lowroll.remote.engine import experts_in
from lowroll.remote.external import ExternalEngine, version_in
from lowroll.remote.http import Absent, Http
from lowroll.rollout import Rollout, Sampling
from lowroll.sync import Sender, State
from lowroll.sync.sender import BUCKET, state_in
from lowroll.utils.files import translate_io_errors
from lowroll.weights.policy import Named

# A model's generation_config.json would otherwise fill these in.
_NEUTRAL = {"repetition_penalty": 1.0, "presence_penalty": 0, "frequency_penalty": 0, "min_p": 0}


class Vllm(ExternalEngine):
    @cached_property
    def _config(self) -> dict[str, Any]:
        """Empty outside its development mode."""
        try:
            return self._http.document("GET", "/server_info?config_format=json")["vllm_config"]
        except Absent:
            return {}

    @cached_property
    def _settings(self) -> dict[str, Any]:
        own = self._config.get("model_config", {})
        kv_format = self._config.get("cache_config", {}).get("cache_dtype")
        format = own.get("quantization") or str(own.get("dtype", "as stored")).split(".")[-1]
        return {
            "model": self._card.get("root") or self._card["id"],
            "format": f"{format} in vLLM",
            "kv": kv_format,
        }

    def _version(self) -> int:
        if not self._config:
            return 0
        return version_in(self._http.document("GET", "/weight_info").get("weight_version"))

    def _check(self, sampling: Sampling) -> None:
        own = self._config.get("model_config", {})
        mode, remedy = own.get("logprobs_mode"), "--logprobs-mode processed_logprobs"
        is_plain = sampling.distribution == (1, 0, 1)
        if mode is None and not is_plain:
            warnings.warn(
                f"{self._http.url} does not tell its settings. Its logprobs are those that were "
                f"sampled from only if it was started with {remedy}.",
                stacklevel=1,
            )
        elif mode not in (None, "processed_logprobs", "raw_logprobs" if is_plain else None):
            raise LowrollError(
                f"{self._http.url} reports {mode}, which are not the logprobs that these settings "
                f"sample from. Start it with {remedy}."
            )

    def _reworded(self, body: dict[str, Any]) -> dict[str, Any]:
        # vLLM rewrites the schemas in `tools`, but hands a template's variables on untouched.
        if "tools" not in body:
            return body
        variables = body.get("chat_template_kwargs", {}) | {"tools": body["tools"]}
        return body | {"tools": None, "chat_template_kwargs": variables}

    def _complete(self, ids: list[int], **settings: Any) -> list[dict[str, Any]]:
        body = {"model": self._card["id"], "prompt": ids, "return_token_ids": True}
        choices = self._http.post("/v1/completions", body | _NEUTRAL | settings)["choices"]
        return sorted(choices, key=lambda choice: choice["index"])

    def _samples(self, ids: list[int], seed: int, n: int, sampling: Sampling) -> list[Rollout]:
        settings = sampling.document() | {"seed": seed, "spaces_between_special_tokens": False}
        choices = self._complete(ids, **settings, n=n, logprobs=0)
        if not choices[0].get("routed_experts"):
            self._lacks_experts("For an MoE on GPUs, start it with --enable-return-routed-experts.")
        return [
            Rollout(
                prompt_ids=list(ids),
                token_ids=choice["token_ids"],
                logprobs=torch.tensor(choice["logprobs"]["token_logprobs"], dtype=torch.float32),
                text=choice["text"],
                finish_reason=choice["finish_reason"],
                experts=self._of_moe_layers(experts_in(choice.get("routed_experts"))),
            )
            for choice in choices
        ]

    def _logprobs(self, ids: list[int]) -> Tensor:
        (choice,) = self._complete(ids, max_tokens=1, temperature=0, prompt_logprobs=0)
        rows = zip(ids[1:], choice["prompt_logprobs"][1:], strict=True)
        values = (row[str(token)]["logprob"] for token, row in rows)
        return torch.tensor(
            [torch.nan if value is None else value for value in values], dtype=torch.float32
        )

    def _is_paused(self) -> bool:
        if not self._config:
            raise LowrollError(
                f"{self._http.url} takes no updates. Start it with VLLM_SERVER_DEV_MODE=1, as "
                "`lowroll plan --target vllm` shows."
            )
        return self._http.document("GET", "/is_paused")["is_paused"]

    def _pause(self, running: str) -> None:
        self._http.post(f"/pause?mode={running}")

    def _resume(self) -> None:
        self._http.post("/reset_prefix_cache?reset_running_requests=true")
        self._http.post("/resume")

    @cached_property
    def _plugin(self) -> "_Plugin":
        backend = (self._config.get("weight_transfer_config") or {}).get("backend")
        worker = self._config["parallel_config"].get("worker_extension_cls")
        if (backend, worker) != (VLLM_BACKEND, VLLM_WORKER):
            raise LowrollError(
                f"{self._http.url} runs without lowroll's plugin. Start it as `lowroll plan "
                "--target vllm` shows, or connect with a folder= that both sides can reach."
            )
        return _Plugin(self._http)

    def _deliver(self, tensors: Named, running: str, delta: bool, version: int) -> Plan:
        if self._options.folder:
            reload = {"weights_path": self._on_disk(tensors, version)}
            with self._updating(running, version):
                self._http.post("/collective_rpc", {"method": "reload_weights", "kwargs": reload})
                self._http.post("/update_weight_version", {"new_version": str(version)})
            return self._layout.plan
        self._plugin.sync(tensors, running=running, delta=delta)
        with self._updating(running, version):
            self._commit("/finish_weight_update", {"weight_version": str(version)}, version)
        self.last_update = self._plugin.last_update
        return self._plugin.plan


class _Plugin(Sender):
    """Leaves an update with lowroll's backend in the server, checked and ready to be loaded."""

    def __init__(self, http: Http) -> None:
        super().__init__()
        self._http, self._is_open = http, False

    @property
    def plan(self) -> Plan:
        return next(iter(self._plans.values()))

    def _ask(self, method: str) -> list[dict[str, Any]]:
        return self._http.post("/collective_rpc", {"method": method})["results"]

    def _state(self) -> State:
        first, *others = workers = self._ask("lowroll_state")
        self._is_open = any(worker["open"] for worker in workers)
        agree = all(other["digest"] == first["digest"] for other in others)
        return state_in(first if agree else first | {"digest": None})

    def _plan_document(self) -> dict[str, Any]:
        return self._ask("lowroll_plan")[0]

    def _send(self, buckets: Iterator[bytes]) -> int:
        def tell(**info: object) -> None:
            self._http.post("/update_weights", {"update_info": info})

        # Nothing is sent until the last tensor has passed its checks.
        with translate_io_errors(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
            file.writelines(buckets)
            file.seek(0)
            if self._is_open:  # by a sender that died
                tell(discard=True)
                self._http.post("/finish_weight_update")
            self._http.post("/start_weight_update")
            for bucket in iter(partial(file.read, BUCKET), b""):
                tell(data=base64.b64encode(bucket).decode())
        tell(seal=True)
        return self._state().version
