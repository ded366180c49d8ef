"""The checkpoint engines `lowroll_X`, which quantize by a layout file for SGLang on its own GPUs.

They serve what lowroll's trainers cannot: calibrated scales, architectures that verl's transformers
cannot plan, and verl's experimental trainers.
"""

import inspect
import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

from verl.checkpoint_engine import CheckpointEngineRegistry

from lowroll.errors import LowrollError

if TYPE_CHECKING:
    from lowroll.checkpoint.writer.layout import Layout
    from lowroll.weights.policy import NamedTensors


class _QuantizingMixin:
    """A mixin that makes one of verl's checkpoint engines send a served checkpoint's tensors."""

    def __init__(
        self,
        *arguments: Any,
        layout: str | os.PathLike[str] | None = None,
        rollout: str | None = None,
        **options: Any,
    ) -> None:
        if layout is None or rollout is None:
            raise LowrollError(
                "This checkpoint engine needs two engine_kwargs: layout, the file that `lowroll "
                "layout` wrote, and rollout, the value of rollout.name."
            )
        if rollout == "vllm":
            raise LowrollError(
                "verl's vLLM worker quantizes whatever it receives, so it would take codes for "
                "weights. Use trainer.v1.trainer_mode=lowroll_separate_async instead."
            )
        self._layout_path = layout
        if (config := _config_of_run()) is not None:
            from lowroll.integrations.verl.guards import check_layout_run

            check_layout_run(config, self._layout)
        super().__init__(*arguments, **options)

    @cached_property
    def _layout(self) -> "Layout":
        from lowroll.checkpoint.writer.layout import Layout

        return Layout.load(self._layout_path)

    def send_weights(self, weights: "NamedTensors", *rest: Any, **options: Any) -> Any:
        from lowroll.weights import named_tensors

        quantized = self._layout.tensors(self._layout.quantize(named_tensors(weights)))
        return super().send_weights(quantized, *rest, **options)  # type: ignore[misc]


def _config_of_run() -> Any:
    """Return the whole configuration of the run, if one of its actors is building this engine.

    verl hands a checkpoint engine none of the run's settings, and builds one even for a trainer
    that never calls it. So they are taken from the caller.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        config = getattr(frame.f_locals.get("self"), "config", None)
        if frame.f_code.co_name == "init_model" and hasattr(config, "_get_root"):
            root = config._get_root()  # type: ignore[union-attr]
            return root if "actor_rollout_ref" in root else None
    return None


def register(transport: str) -> None:
    """Add `lowroll_<transport>` to verl's registry. Importing the plugin adds verl's own."""
    inner = CheckpointEngineRegistry.get(transport)
    engine = type(f"Quantizing{inner.__name__}", (_QuantizingMixin, inner), {})
    CheckpointEngineRegistry.register(f"lowroll_{transport}")(engine)
