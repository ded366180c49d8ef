"""The client for a vLLM server. All but sampling needs the server's VLLM_SERVER_DEV_MODE=1."""

import base64
import tempfile
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from lowroll.compat.launch import VLLM_BACKEND, VLLM_WORKER
from lowroll.errors import LowrollError
from lowroll.planning import Plan
from lowroll.remote.external import ExternalEngine, logprobs_tensor, parse_version
from lowroll.remote.http import HttpClient, NotFound
from lowroll.remote.lowroll_server import decode_experts
from lowroll.rollout import Rollout, Sampling
from lowroll.sync import OutgoingUpdate, ReceiverState, Sender, Transport, frames
from lowroll.utils.files import translate_io_errors
from lowroll.weights.policy import NamedTensors

# A model's generation_config.json would otherwise fill these in.
_NEUTRAL = {"repetition_penalty": 1.0, "presence_penalty": 0, "frequency_penalty": 0, "min_p": 0}


class VllmClient(ExternalEngine):
    """A client for vLLM, which syncs through lowroll's plugin or through a shared folder."""

    @cached_property
    def _config(self) -> dict[str, Any]:
        """The server's `VllmConfig`, which is empty outside its development mode."""
        try:
            return self._http.fetch("/server_info?config_format=json")["vllm_config"]
        except NotFound:
            return {}

    @cached_property
    def _settings(self) -> dict[str, Any]:
        model_config = self._config.get("model_config", {})
        dtype = str(model_config.get("dtype", "as stored")).split(".")[-1]
        return {
            "model": self._card.get("root") or self._card["id"],
            "format": f"{model_config.get('quantization') or dtype} in vLLM",
            "kv": self._config.get("cache_config", {}).get("cache_dtype"),
        }

    def _fetch_version(self) -> int:
        if not self._config:
            return 0
        return parse_version(self._http.fetch("/weight_info").get("weight_version"))

    def _check_sampling(self, sampling: Sampling) -> None:
        mode = self._config.get("model_config", {}).get("logprobs_mode")
        samples_raw_logits = sampling.distribution == (1, 0, 1)  # temperature, top-k and top-p
        if mode == "processed_logprobs" or (samples_raw_logits and mode in (None, "raw_logprobs")):
            return
        remedy = "--logprobs-mode processed_logprobs"
        if mode is not None:
            raise LowrollError(
                f"{self._http.url} reports {mode}, which are not the logprobs that these settings "
                f"sample from. Start it with {remedy}."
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

    def _complete(self, ids: list[int], **settings: Any) -> list[dict[str, Any]]:
        """Post one prompt to /v1/completions, and return its choices in order."""
        body = {"model": self._card["id"], "prompt": ids, "return_token_ids": True}
        choices = self._http.post("/v1/completions", body | _NEUTRAL | settings)["choices"]
        return sorted(choices, key=lambda choice: choice["index"])

    def _sample(self, ids: list[int], seed: int, n: int, sampling: Sampling) -> list[Rollout]:
        settings = sampling.document() | {"seed": seed, "spaces_between_special_tokens": False}
        choices = self._complete(ids, **settings, n=n, logprobs=0)
        if not choices[0].get("routed_experts"):
            remedy = "For an MoE on GPUs, start it with --enable-return-routed-experts."
            self._warn_no_experts(remedy)
        return [self._to_rollout(ids, choice) for choice in choices]

    def _to_rollout(self, ids: list[int], choice: dict[str, Any]) -> Rollout:
        experts = decode_experts(choice.get("routed_experts"))
        return Rollout(
            prompt_ids=list(ids),
            token_ids=choice["token_ids"],
            logprobs=logprobs_tensor(choice["logprobs"]["token_logprobs"]),
            text=choice["text"],
            finish_reason=choice["finish_reason"],
            experts=None if experts is None else self._drop_dense_layers(experts),
        )

    def _prompt_logprobs(self, ids: list[int]) -> Tensor:
        (choice,) = self._complete(ids, max_tokens=1, temperature=0, prompt_logprobs=0)
        rows = zip(ids[1:], choice["prompt_logprobs"][1:], strict=True)
        return logprobs_tensor(row[str(token)]["logprob"] for token, row in rows)

    def _is_paused(self) -> bool:
        if not self._config:
            raise LowrollError(
                f"{self._http.url} takes no updates. Start it with VLLM_SERVER_DEV_MODE=1, as "
                "`lowroll plan --target vllm` shows."
            )
        return self._http.fetch("/is_paused")["is_paused"]

    def _pause(self, running: str) -> None:
        self._http.post(f"/pause?mode={running}")

    def _resume(self) -> None:
        self._http.post("/reset_prefix_cache?reset_running_requests=true")
        self._http.post("/resume")

    def _load_checkpoint(self, path: str, version: int) -> None:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        self._http.post("/collective_rpc", reload)
        self._http.post("/update_weight_version", {"new_version": str(version)})

    def _push_weights(self, tensors: NamedTensors, running: str, delta: bool, version: int) -> Plan:
        self._sender.send(tensors, running, delta)
        with self._paused(running, version):
            self._commit("/finish_weight_update", {"weight_version": str(version)}, version)
        self.last_update = self._sender.last_update
        return self._sender.plan

    @cached_property
    def _sender(self) -> Sender:
        backend = (self._config.get("weight_transfer_config") or {}).get("backend")
        worker = self._config["parallel_config"].get("worker_extension_cls")
        if (backend, worker) != (VLLM_BACKEND, VLLM_WORKER):
            raise LowrollError(
                f"{self._http.url} runs without lowroll's plugin. Start it as `lowroll plan "
                "--target vllm` shows, or connect with a folder= that both sides can reach."
            )
        return Sender(VllmPluginTransport(self._http))


@dataclass
class VllmPluginTransport(Transport):
    """The transport to lowroll's plugin in each of vLLM's workers.

    It leaves an update there, checked. The model takes it only at /finish_weight_update.
    """

    http: HttpClient
    has_open_update: bool = False  # as of the last call of `state`

    def state(self) -> ReceiverState:
        workers = self._collective_rpc("lowroll_state")
        self.has_open_update = any(worker["open"] for worker in workers)
        digests = {worker["digest"] for worker in workers}
        digest = digests.pop() if len(digests) == 1 else None  # a delta must fit every worker
        return ReceiverState.from_document(workers[0] | {"digest": digest})

    def plan_document(self) -> dict[str, Any]:
        return self._collective_rpc("lowroll_plan")[0]

    def send(self, update: OutgoingUpdate) -> int:
        # The update goes by way of a file, so that nothing is sent until all has passed its checks.
        with translate_io_errors(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
            file.writelines(update.buckets())
            file.seek(0)
            if self.has_open_update:  # its sender died
                self._post_message(discard=True)
                self.http.post("/finish_weight_update")
            self.http.post("/start_weight_update")
            while bucket := file.read(frames.BUCKET_BYTES):
                self._post_message(data=base64.b64encode(bucket).decode())
        self._post_message(seal=True)
        return self.state().version

    def _collective_rpc(self, method: str) -> list[dict[str, Any]]:
        return self.http.post("/collective_rpc", {"method": method})["results"]

    def _post_message(self, **message: object) -> None:
        self.http.post("/update_weights", {"update_info": message})
