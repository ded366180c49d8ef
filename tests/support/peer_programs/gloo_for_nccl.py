"""A module whose import, in a vLLM worker, puts the gloo twin in the place of the NCCL backend."""

from vllm.distributed.weight_transfer import WeightTransferEngineFactory

from lowroll.integrations.vllm.gloo import GlooEngine

WeightTransferEngineFactory._registry["nccl"] = lambda: GlooEngine


class NoExtension:
    """A worker extension that adds nothing, and only has this module imported."""
