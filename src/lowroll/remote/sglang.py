"""An SGLang server."""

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
from lowroll.remote.external import ExternalEngine, seed_of, version_in
from lowroll.rollout import Rollout, Sampling
from lowroll.weights.policy import Named

_LAYER = re.compile(r"layers\.\d+\.")


class Sglang(ExternalEngine):
    @cached_property
    def _info(self) -> dict[str, Any]:
        return self._http.document("GET", "/server_info")

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return {
            "model": self._http.document("GET", "/model_info")["model_path"],
            "format": f"{self._info.get('quantization') or 'as stored'} in SGLang",
            "kv": self._info.get("kv_cache_dtype"),
        }

    def _version(self) -> int:
        return version_in(self._http.document("GET", "/model_info").get("weight_version"))

    def _check(self, sampling: Sampling) -> None:
        if sampling.distribution[1:] != (0, 1):
            raise LowrollError(
                f"{self._http.url} is SGLang, whose logprobs leave out top-k and top-p, so they "
                "would not be those that were sampled from. Use top_k=0 and top_p=1."
            )
        if not self._info.get("enable_return_routed_experts"):
            self._lacks_experts("For an MoE, start it with --enable-return-routed-experts.")

    def _reworded(self, body: dict[str, Any]) -> dict[str, Any]:
        functions = (tool.get("function") for tool in body.get("tools", ()))
        if any(isinstance(each, dict) and "return" in each for each in functions):
            warnings.warn(
                f"{self._http.url} is SGLang, which leaves what a tool returns out of the prompt. "
                "To keep it, apply the chat template here and pass token ids.",
                stacklevel=1,
            )
        # Without this, SGLang gives a final assistant message to the user. It continues one by
        # appending the content to the generation prompt, so it needs this then too.
        return body | {"add_generation_prompt": True}

    def _samples(self, ids: list[int], seed: int, n: int, sampling: Sampling) -> list[Rollout]:
        settings = {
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
            "sampling_params": [settings | {"sampling_seed": seed_of(seed, i)} for i in range(n)],
            "return_logprob": True,
            "return_routed_experts": bool(self._info.get("enable_return_routed_experts")),
        }
        return [self._rollout(ids, answer) for answer in self._http.post("/generate", body)]

    def _rollout(self, ids: list[int], answer: dict[str, Any]) -> Rollout:
        about, experts = answer["meta_info"], None
        triples = about["output_token_logprobs"]
        if encoded := about.get("routed_experts"):
            flat = torch.from_numpy(np.frombuffer(base64.b64decode(encoded), np.int32).copy())
            experts = flat.view(len(ids) + len(triples) - 1, len(self._has_experts), -1)
        return Rollout(
            prompt_ids=list(ids),
            token_ids=[token for _, token, _ in triples],
            logprobs=_values(triples),
            text=answer["text"],
            finish_reason=about["finish_reason"]["type"],
            experts=self._of_moe_layers(experts),
        )

    def _logprobs(self, ids: list[int]) -> Tensor:
        body = {"input_ids": ids, "return_logprob": True, "logprob_start_len": 0}
        settings = {"sampling_params": {"max_new_tokens": 1, "temperature": 0}}
        answer = self._http.post("/generate", body | settings)
        return _values(answer["meta_info"]["input_token_logprobs"][1:])

    def _pause(self, running: str) -> None:
        self._http.post("/pause_generation", {"mode": "abort" if running == "abort" else "retract"})

    def _resume(self) -> None:
        self._http.post("/continue_generation", {})

    def _deliver(self, tensors: Named, running: str, delta: bool, version: int) -> Plan:
        if self._options.folder:
            body = {"model_path": self._on_disk(tensors, version), "flush_cache": True}
            with self._updating(running, version):
                body["weight_version"] = str(version)
                self._commit("/update_weights_from_disk", body, version)
            return self._layout.plan
        named, group = self._layout.tensors(self._spooled(tensors).parts()), self._group
        with self._updating(running, version):
            if self._doubt:
                with suppress(LowrollError):  # that of an update which broke off may be open
                    self._http.post("/end_weight_update", {})
            self._http.post("/begin_weight_update", {})
            for _, layer in itertools.groupby(named, lambda pair: _LAYER.findall(pair[0])):
                self._send(group, dict(layer))
            self._http.post("/end_weight_update", {})
            self._http.post("/flush_cache")
            label = {"new_version": str(version), "abort_all_requests": False}
            self._commit("/update_weight_version", label, version)
        return self._layout.plan

    @cached_property
    def _group(self) -> Broadcaster:
        if self._info.get("dp_size", 1) * self._info.get("pp_size", 1) > 1:
            raise LowrollError(
                f"{self._http.url} has data- or pipeline-parallel ranks, which a broadcast does "
                "not reach. Connect with a folder= that both sides can reach."
            )
        size, device = self._info["tp_size"] + 1, self._info.get("device") or "cuda"
        group = Broadcaster(self._http.host, size, device, self._http.timeout)
        body = {"master_address": group.address, "master_port": group.port, "rank_offset": 1}
        body |= {"world_size": size, "group_name": group.name, "backend": group.backend}
        self._beside("/init_weights_update_group", body, group.join)
        return group

    def _send(self, group: Broadcaster, layer: dict[str, Tensor]) -> None:
        # As one run of bytes, in which only this order aligns every tensor to its own type.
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
        self._beside("/update_weights_from_distributed", body, lambda: group.send(data))

    def _beside(self, path: str, body: dict[str, Any], collective: Callable[[], None]) -> None:
        """The server answers only after its side of the collective, or if it refuses to start."""
        ours = Future[None]()

        def run() -> None:
            try:
                collective()
                ours.set_result(None)
            except (LowrollError, RuntimeError) as error:
                ours.set_exception(LowrollError(f"The broadcast failed: {short_message(error)}"))

        threading.Thread(target=run, daemon=True).start()  # after a refusal it waits in vain
        try:
            self._http.post(path, body)
            ours.result()
        except BaseException:
            vars(self).pop("_group", None)  # its ranks are out of step
            raise

    def close(self) -> None:
        if group := vars(self).pop("_group", None):
            with suppress(LowrollError):
                self._http.post("/destroy_weights_update_group", {"group_name": group.name})
        super().close()


def _values(triples: list[list[Any]]) -> Tensor:
    values = [torch.nan if value is None else value for value, _, _ in triples]
    return torch.tensor(values, dtype=torch.float32)
