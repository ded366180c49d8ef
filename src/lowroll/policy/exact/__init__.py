"""A policy whose forward pass is the engine's, with straight-through gradients."""

from lowroll.policy.exact.forward import EngineForward
from lowroll.policy.exact.policy import ExactForward, make_exact
