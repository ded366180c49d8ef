"""The client for an SGLang server."""

import base64
import itertools
import re
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowroll.errors import LowrollError, short_message
from lowroll.planning import Plan
from lowroll.remote.broadcast import Broadcaster
from lowroll.remote.external import ExternalEngine, derive_seed, logprobs_tensor, parse_version
from lowroll.rollout import Rollout, Sampling
from lowroll.weights.policy import NamedTensors

# Tensors whose names have the same matches belong to one layer, and are sent together.
_LAYER = re.compile(r"layers\.\d+\.")


class SglangClient(ExternalEngine):
    """A client for SGLang, which syncs by a broadcast or through a shared folder."""

    _group: Broadcaster | None = None  # formed at the first broadcast

    @cached_property
    def _info(self) -> dict[str, Any]:
        """The arguments that the server was started with."""
        return self._http.fetch("/server_info")

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return {
            "model": self._http.fetch("/model_info")["model_path"],
            "format": f"{self._info.get('quantization') or 'as stored'} in SGLang",
            "kv": self._info.get("kv_cache_dtype"),
        }

    def close(self) -> None:
        if self._group:
            with suppress(LowrollError):
                self._http.post("/destroy_weights_update_group", {"group_name": self._group.name})
            self._group = None
        super().close()

    def _fetch_version(self) -> int:
        return parse_version(self._http.fetch("/model_info").get("weight_version"))

    def _check_sampling(self, sampling: Sampling) -> None:
        _, top_k, top_p = sampling.distribution
        if top_k != 0 or top_p != 1:
            raise LowrollError(
                f"{self._http.url} is SGLang, whose logprobs leave out top-k and top-p, so they "
                "would not be those that were sampled from. Use top_k=0 and top_p=1."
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
            "ignore_eos": sampling.ignore_eos,
            "skip_special_tokens": sampling.skip_special_tokens,
            "spaces_between_special_tokens": False,
        }
        body = {
            "input_ids": [ids] * n,
            "sampling_params": [params | {"sampling_seed": derive_seed(seed, i)} for i in range(n)],
            "return_logprob": True,
            "return_routed_experts": bool(self._info.get("enable_return_routed_experts")),
        }
        return [self._to_rollout(ids, output) for output in self._http.post("/generate", body)]

    def _to_rollout(self, ids: list[int], output: dict[str, Any]) -> Rollout:
        meta_info = output["meta_info"]
        sampled = meta_info["output_token_logprobs"]  # a logprob, an id and a text for each token
        experts = None
        if encoded := meta_info.get("routed_experts"):
            flat = torch.from_numpy(np.frombuffer(base64.b64decode(encoded), np.int32).copy())
            experts = self._drop_dense_layers(flat.view(len(ids) + len(sampled) - 1, -1))
        return Rollout(
            prompt_ids=list(ids),
            token_ids=[token for _, token, _ in sampled],
            logprobs=logprobs_tensor(logprob for logprob, _, _ in sampled),
            text=output["text"],
            finish_reason=meta_info["finish_reason"]["type"],
            experts=experts,
        )

    def _prompt_logprobs(self, ids: list[int]) -> Tensor:
        body = {"input_ids": ids, "return_logprob": True, "logprob_start_len": 0}
        body["sampling_params"] = {"max_new_tokens": 1, "temperature": 0}
        scored = self._http.post("/generate", body)["meta_info"]["input_token_logprobs"]
        return logprobs_tensor(logprob for logprob, _, _ in scored[1:])

    def _pause(self, running: str) -> None:
        self._http.post("/pause_generation", {"mode": "abort" if running == "abort" else "retract"})

    def _resume(self) -> None:
        self._http.post("/continue_generation", {})

    def _load_checkpoint(self, path: str, version: int) -> None:
        body = {"model_path": path, "flush_cache": True, "weight_version": str(version)}
        self._commit("/update_weights_from_disk", body, version)

    def _push_weights(self, tensors: NamedTensors, running: str, delta: bool, version: int) -> Plan:
        quantized = self._layout.tensors(self._stage(tensors))
        group = self._group = self._group or self._form_group()
        with self._paused(running, version):
            if self._sync_error:
                with suppress(LowrollError):  # the update that broke off may still be open
                    self._http.post("/end_weight_update", {})
            self._http.post("/begin_weight_update", {})
            for _, layer in itertools.groupby(quantized, lambda pair: _LAYER.findall(pair[0])):
                self._broadcast_layer(group, dict(layer))
            self._http.post("/end_weight_update", {})
            self._http.post("/flush_cache")
            body = {"new_version": str(version), "abort_all_requests": False}
            self._commit("/update_weight_version", body, version)
        return self._layout.plan

    def _form_group(self) -> Broadcaster:
        """Form a process group of this process and the server's tensor-parallel ranks."""
        if self._info.get("dp_size", 1) * self._info.get("pp_size", 1) > 1:
            raise LowrollError(
                f"{self._http.url} has data- or pipeline-parallel ranks, which a broadcast does "
                "not reach. Connect with a folder= that both sides can reach."
            )
        world_size = self._info["tp_size"] + 1
        device = self._info.get("device") or "cuda"
        group = Broadcaster(self._http.host, world_size, device, self._http.timeout)
        body = {"master_address": group.address, "master_port": group.port, "rank_offset": 1}
        body |= {"world_size": world_size, "group_name": group.name, "backend": group.backend}
        self._post_with_collective("/init_weights_update_group", body, group.join)
        return group

    def _broadcast_layer(self, group: Broadcaster, layer: dict[str, Tensor]) -> None:
        """Send a layer's tensors as one flat buffer."""
        # The widest types come first, so that every tensor is aligned to its own.
        names = sorted(layer, key=lambda name: -layer[name].itemsize)
        body = {
            "names": names,
            "dtypes": [str(layer[name].dtype).removeprefix("torch.") for name in names],
            "shapes": [list(layer[name].shape) for name in names],
            "group_name": group.name,
            "load_format": "flattened_bucket",
            "flush_cache": False,
        }
        data = torch.cat([layer[name].flatten().view(torch.uint8) for name in names])
        path = "/update_weights_from_distributed"
        self._post_with_collective(path, body, lambda: group.send(data))

    def _post_with_collective(self, path: str, body: Any, collective: Callable[[], None]) -> None:
        """Post a request while another thread runs this side of the collective that it starts.

        The server answers only after its own side has ended, or if it refuses to start.
        """
        outcome = Future[None]()

        def run() -> None:
            try:
                collective()
                outcome.set_result(None)
            except (LowrollError, RuntimeError) as error:
                outcome.set_exception(LowrollError(f"The broadcast failed: {short_message(error)}"))

        threading.Thread(target=run, daemon=True).start()  # after a refusal it waits for ever
        try:
            self._http.post(path, body)
            outcome.result()
        except BaseException:
            self._group = None  # its ranks are out of step
            raise
