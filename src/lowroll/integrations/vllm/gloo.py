"""The twin of vLLM's `nccl` backend for a CPU. It reads the same messages and the same bytes."""

import math
from typing import Any

import torch
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.distributed.weight_transfer.packed_tensor import unpack_tensor

from lowroll.integrations.vllm.reload import repack_for_cpu
from lowroll.utils.broadcast import BroadcastGroup

_TIMEOUT_SECONDS = 120


class GlooEngine(NCCLWeightTransferEngine):
    """vLLM's NCCL engine with gloo in the place of NCCL and of CUDA's streams."""

    def init_transfer_engine(self, init_info: Any) -> None:
        config = self.parallel_config
        rank = init_info.rank_offset + config.data_parallel_index * config.world_size + config.rank
        self._group = BroadcastGroup.follow(
            init_info.master_address, init_info.master_port, rank, init_info.world_size
        )
        self._group.join(torch.device("cpu"), _TIMEOUT_SECONDS)

    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        repack_for_cpu(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: Any, load_weights: Any = None) -> None:
        dtypes = [getattr(torch, name) for name in update_info.dtype_names]
        pairs = zip(update_info.shapes, dtypes, strict=True)
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in pairs]
        data = torch.empty(sum(sizes), dtype=torch.uint8)
        self._group.broadcast(data)
        self.model.load_weights(
            unpack_tensor(data, update_info.names, update_info.shapes, dtypes, sizes)
        )
