"""Generation: the scheduler, the KV cache, the runner and the sampler."""

from lowroll.engine.engine import Engine, core_of
