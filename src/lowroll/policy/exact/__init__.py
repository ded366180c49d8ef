"""A policy whose forward pass is the engine's, with straight-through gradients."""

from lowroll.policy.exact.forward import ExactForward, make_exact
