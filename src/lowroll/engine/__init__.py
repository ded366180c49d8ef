"""Generation: the scheduler, the KV cache, the runner and the sampler."""

from lowroll.engine.engine import Engine, core_of

__all__ = ["Engine", "core_of"]
