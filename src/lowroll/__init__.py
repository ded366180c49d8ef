"""Low-precision RL rollouts for Mixture-of-Experts models, with their mismatch measured.

The names in `__all__` are the public interface; the modules behind them may move. Each is imported
at its first use, so that `import lowroll` loads neither torch nor transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lowroll.errors import LowrollError

if TYPE_CHECKING:
    from lowroll.compat import plan
    from lowroll.conversion import convert
    from lowroll.engine import Engine
    from lowroll.episodes import run_episodes
    from lowroll.formats import QuantizedTensor
    from lowroll.kernels import MoeBackend, Supports, quantize, route
    from lowroll.offpolicy import correct, mismatch
    from lowroll.planning import Plan
    from lowroll.policy import lora_policy, make_exact, score
    from lowroll.remote import connect
    from lowroll.rollout import Rollout, Sampling
    from lowroll.routing import Routing, RoutingMethod

__all__ = [
    "Engine",
    "LowrollError",
    "MoeBackend",
    "Plan",
    "QuantizedTensor",
    "Rollout",
    "Routing",
    "RoutingMethod",
    "Sampling",
    "Supports",
    "connect",
    "convert",
    "correct",
    "lora_policy",
    "make_exact",
    "mismatch",
    "plan",
    "quantize",
    "route",
    "run_episodes",
    "score",
]

_HOMES = {
    "Engine": "engine",
    "MoeBackend": "kernels",
    "Plan": "planning",
    "QuantizedTensor": "formats",
    "Rollout": "rollout",
    "Routing": "routing",
    "RoutingMethod": "routing",
    "Sampling": "rollout",
    "Supports": "kernels",
    "connect": "remote",
    "convert": "conversion",
    "correct": "offpolicy",
    "lora_policy": "policy",
    "make_exact": "policy",
    "mismatch": "offpolicy",
    "plan": "compat",
    "quantize": "kernels",
    "route": "kernels",
    "run_episodes": "episodes",
    "score": "policy",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lowroll' has no attribute {name!r}")
    return getattr(import_module(f"lowroll.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
