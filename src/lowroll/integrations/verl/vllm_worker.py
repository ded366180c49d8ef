"""The extension of verl's vLLM workers that loads tensors which are quantized already."""

import traceback
from typing import Any, Self

from torch import Tensor
from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightReceiver
from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension
from vllm.config import set_current_vllm_config

from lowroll.errors import LowrollError
from lowroll.integrations.vllm.reload import ModelReload


class WorkerExtension(vLLMColocateWorkerExtension):
    """verl's extension, with vLLM's own reload in the place of verl's quantizing and patches."""

    def __new__(cls, **options: Any) -> Self:
        # verl patches vLLM's quantization methods if the configuration that it is shown has any.
        return super().__new__(cls)

    def update_weights_from_ipc(self, use_shm: bool = False, **options: Any) -> None:
        """Receive one update by verl's transport, and load it as a checkpoint."""
        model = self.model_runner.get_model()
        reload = ModelReload(model, self.vllm_config.model_config, self.device)

        failures: list[str] = []  # as text, since a traceback would keep the bucket mapped

        def load(bucket: list[tuple[str, Tensor]], is_last: bool) -> None:
            # verl reuses the bucket's memory, and vLLM keeps each tensor until its layer is whole.
            try:
                if not failures:
                    model.load_weights((name, tensor.clone()) for name, tensor in bucket)
            except Exception:  # The sender would wait for ever for this bucket's receipt.
                failures.append(traceback.format_exc())

        receiver = BucketedWeightReceiver(self._get_zmq_handle(), self.device, use_shm)
        with set_current_vllm_config(self.vllm_config), reload.loading():
            reload.start()
            receiver.receive_weights(on_bucket_received=load)
            if failures:
                raise LowrollError(f"vLLM could not load the update. {failures[0]}")
            reload.finish()
