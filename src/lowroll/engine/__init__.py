"""Generation: the scheduler, the KV cache, the runner and the sampler."""

from lowroll.engine.engine import Engine, receiver_of, weights_of

__all__ = ["Engine", "receiver_of", "weights_of"]
