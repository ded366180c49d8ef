"""Generation: the scheduler, the KV cache, the runner and the sampler."""

from lowroll.engine.engine import Engine, weights_of

__all__ = ["Engine", "weights_of"]
