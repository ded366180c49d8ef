"""vLLM's weight-transfer backend `lowroll`, which takes an update by any of lowroll's transports.

Buckets go to one of vLLM's own backends, which this one wraps. An update stream is gathered and
checked whole before the model is touched.
"""

import base64
import importlib
import json
import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any

import torch
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)

from lowroll.checkpoint.writer.layout import Layout
from lowroll.errors import short_message
from lowroll.integrations.vllm.reload import ModelReload
from lowroll.sync import DiskWeightStore, Receiver

_SENDER_TIMEOUT_SECONDS = 120  # after which a silent sender is taken for dead
_BACKENDS = {
    "nccl": ("vllm.distributed.weight_transfer.nccl_engine", "NCCLWeightTransferEngine"),
    "ipc": ("vllm.distributed.weight_transfer.ipc_engine", "IPCWeightTransferEngine"),
    "gloo": ("lowroll.integrations.vllm.gloo", "GlooEngine"),
}


@dataclass
class _InitMessage(WeightTransferInitInfo):
    """The backend that is to carry buckets, and what that backend's own `init_info` would be."""

    backend: str = ""
    init_info: dict[str, Any] = field(default_factory=dict)


@dataclass
class _UpdateMessage(WeightTransferUpdateInfo):
    """One message of an update, as `PluginSession` posts it.

    Attributes:
        bucket: the `update_info` of the wrapped backend, for one bucket.
        data: more of an update stream, in base64.
        seal: whether that stream has ended. It is loaded at the end of this update, unless `defer`.
        discard: whether the stream is to be dropped.
        load: whether to complete the model now, from the buckets or from the last sealed stream.
    """

    bucket: dict[str, Any] | None = None
    data: str = ""
    seal: bool = False
    defer: bool = False
    discard: bool = False
    load: bool = False


class PluginEngine(WeightTransferEngine):
    """The receiving end in a vLLM worker. Its constructor's arguments differ between releases."""

    init_info_cls = _InitMessage
    update_info_cls = _UpdateMessage
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._arguments = arguments, options
        if hasattr(self, "model_config"):
            self.configure(self.model_config)
        self._backend: Any = None
        self._is_backend_open = False
        self._stream: IO[bytes] | None = None
        self._loads_at_finish = False
        self._error = ""
        self._last_message_at = 0.0

    def configure(self, model_config: Any) -> None:
        """Take the model's configuration, once. The oldest release leaves that to our `Worker`."""
        if not hasattr(self, "_reload"):
            self._model_path: str = model_config.model  # a reload from a folder would change it
            device = next(self.model.parameters()).device
            self._reload = ModelReload(self.model, model_config, device)

    # What a sender asks for.

    def health(self) -> dict[str, Any]:
        """Return the worker's GPU, and its failure in this update if it has had one."""
        device = self._reload.device
        gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        return {"gpu": gpu, "error": self._error}

    def state(self) -> dict[str, Any]:
        """Return the state of the receiver of streams, and whether a sender is at work on one."""
        is_open = self._stream is not None
        busy = is_open and time.monotonic() - self._last_message_at < _SENDER_TIMEOUT_SECONDS
        return self._receiver.state.document() | {"open": is_open, "busy": busy}

    def plan_document(self) -> dict[str, Any]:
        return json.loads(self._receiver.plan_document)

    def abandon(self) -> None:
        """Drop an update that broke off. What the model has taken of it stays there."""
        self._error = ""
        self._loads_at_finish = False
        self._close_stream()
        with self._reporting_errors():
            self._finish_reload()

    # What vLLM calls.

    def init_transfer_engine(self, init_info: _InitMessage) -> None:
        with self._reporting_errors():
            self.shutdown()
            if init_info.backend:
                module, name = _BACKENDS[init_info.backend]
                arguments, options = self._arguments
                backend = getattr(importlib.import_module(module), name)(*arguments, **options)
                backend.init_transfer_engine(backend.parse_init_info(init_info.init_info))
                self._backend = backend

    def start_weight_update(self) -> None:
        """Do nothing, as the first message shows what kind of update this is."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, message: _UpdateMessage, load_weights: Any = None) -> None:
        with self._reporting_errors():
            if message.bucket is not None:
                with self._reload.loading():
                    self._receive_bucket(message.bucket)
            elif message.load:
                self._load()
            elif message.discard:
                self._close_stream()
            else:
                self._receive_stream(message)

    def finish_weight_update(self) -> None:
        with self._reporting_errors():
            if self._loads_at_finish:
                self._load()

    def shutdown(self) -> None:
        self._close_stream()
        if self._backend:
            self._backend.shutdown()
        self._backend = None

    @staticmethod
    def trainer_send_weights(*arguments: Any, **options: Any) -> None:
        """Refuse to send. Older releases require this method."""
        raise NotImplementedError("Send updates with lowroll.connect(url).sync(policy).")

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """Keep a failure for `health` to report, and raise it only where there is one rank.

        After a rank has raised, vLLM leaves the later ranks' replies unread, and takes them for
        their replies to the next call.
        """
        try:
            yield
        except Exception as error:
            self._error = f"{type(error).__name__}: {short_message(error)}"
            self._loads_at_finish = False
            self._close_stream()
            if self.parallel_config.world_size == 1:
                raise
            logging.getLogger("vllm").exception("An update of the weights failed.")

    # Buckets.

    def _receive_bucket(self, update_info: dict[str, Any]) -> None:
        if not hasattr(self._backend, "start_weight_update"):  # the oldest release's backends
            self._reload.start()
            message = self._backend.parse_update_info(update_info)
            self._backend.receive_weights(message, self.model.load_weights)
            return
        if not self._is_backend_open:
            self._is_backend_open = True
            self._backend.start_weight_update()
        self._backend.update_weights(update_info)

    def _finish_reload(self) -> None:
        if self._is_backend_open:
            self._is_backend_open = False
            with self._reload.loading():
                self._backend.finish_weight_update()
        self._reload.finish()

    def _load(self) -> None:
        """Complete the model: from its buckets if any have come, or else from the last stream."""
        self._loads_at_finish = False
        if not (self._is_backend_open or self._reload.is_open):
            layout = self._layout.for_vllm_reload()
            self._reload.start()
            with torch.no_grad(), self._reload.loading():
                self.model.load_weights(layout.tensors(self._store.shards()))
        self._finish_reload()

    # Streams. The checked copy stays on disk, as the base of the next delta.

    @cached_property
    def _layout(self) -> Layout:
        return Layout.load(self._model_path)

    @cached_property
    def _store(self) -> DiskWeightStore:
        return DiskWeightStore(self._layout.plan)

    @cached_property
    def _receiver(self) -> Receiver:
        return Receiver(self._store)

    def _receive_stream(self, message: _UpdateMessage) -> None:
        self._stream = self._stream or tempfile.TemporaryFile()  # noqa: SIM115 (later calls use it)
        self._stream.write(base64.b64decode(message.data))
        self._last_message_at = time.monotonic()
        if message.seal:
            self._stream.seek(0)
            with torch.device("cpu"):
                self._receiver.receive(self._stream.read)
            self._close_stream()
            self._loads_at_finish = not message.defer

    def _close_stream(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None
