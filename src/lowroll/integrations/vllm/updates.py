"""vLLM's weight-transfer backend `lowroll`. The model is touched only by a whole, sound update."""

import base64
import json
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import torch
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
)

from lowroll.checkpoint.writer.layout import Layout
from lowroll.sync import DiskWeightStore, Receiver

_SENDER_TIMEOUT_SECONDS = 120  # after which a silent sender is taken for dead


@dataclass
class _UpdateMessage(WeightTransferUpdateInfo):
    """One message of an update, as `VllmPluginTransport` posts it.

    Attributes:
        data: more of the stream, in base64.
        seal: whether the stream has ended.
        discard: whether the update is to be dropped.
    """

    data: str = ""
    seal: bool = False
    discard: bool = False


class PluginEngine(WeightTransferEngine):
    """The receiving end in a vLLM worker.

    A stream is gathered in a file, checked when it is sealed, and loaded into the model at the
    finish. The checked copy stays on disk, as the base of the next delta.
    """

    init_info_cls = WeightTransferInitInfo  # which has no fields
    update_info_cls = _UpdateMessage
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._model_path: str = self.model_config.model  # a reload from a folder would change it
        self._stream: IO[bytes] | None = None
        self._is_sealed = False
        self._last_message_at = 0.0

    @cached_property
    def _layout(self) -> Layout:
        return Layout.load(self._model_path)

    @cached_property
    def _store(self) -> DiskWeightStore:
        return DiskWeightStore(self._layout.plan)

    @cached_property
    def _receiver(self) -> Receiver:
        return Receiver(self._store)

    def state(self) -> dict[str, Any]:
        """Return the receiver's state, and whether an update is open, even a dead sender's."""
        is_open = self._stream is not None
        busy = is_open and time.monotonic() - self._last_message_at < _SENDER_TIMEOUT_SECONDS
        return self._receiver.state.document() | {"open": is_open, "busy": busy}

    def plan_document(self) -> dict[str, Any]:
        return json.loads(self._receiver.plan_document)

    def init_transfer_engine(self, init_info: WeightTransferInitInfo) -> None:
        """Do nothing, as the updates come with the requests."""

    def shutdown(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def start_weight_update(self) -> None:
        self._stream = tempfile.TemporaryFile()  # noqa: SIM115 (later calls go on with it)
        self._is_sealed = False
        self._last_message_at = time.monotonic()

    def update_weights(self, update_info: dict[str, Any]) -> None:
        try:
            self.receive_weights(self.parse_update_info(update_info))
        except BaseException:  # vLLM then ends the update too
            self.shutdown()
            raise

    def receive_weights(self, message: _UpdateMessage) -> None:
        assert self._stream
        self._stream.write(base64.b64decode(message.data))
        if message.seal:
            self._stream.seek(0)
            self._receiver.receive(self._stream.read)
        self._is_sealed = message.seal and not message.discard
        self._last_message_at = time.monotonic()

    @torch.no_grad()
    def finish_weight_update(self) -> None:
        if self._is_sealed:
            initialize_layerwise_reload(self.model)
            self.model.load_weights(self._layout.tensors(self._store.shards()))
            finalize_layerwise_reload(self.model, self.model_config)
            if self.device.type == "cpu":
                self._repack_experts()
        self.shutdown()

    def _repack_experts(self) -> None:
        """Pack unquantized experts for vLLM's CPU kernels, which it does only on the first load."""
        for layer in self.model.modules():
            method = getattr(layer, "quant_method", None)
            if isinstance(method, UnquantizedFusedMoEMethod):
                method.moe_kernel.fused_experts.process_weights_after_loading(layer)
