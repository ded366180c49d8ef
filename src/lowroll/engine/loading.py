"""Which plan an engine follows: the one that a checkpoint was written by, or a new one."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from lowroll.checkpoint import Checkpoint
from lowroll.checkpoint.adapters import adapter_files
from lowroll.checkpoint.files import TensorFiles, identity_of
from lowroll.errors import LowrollError
from lowroll.formats import activations_for
from lowroll.planning import Model, Plan, Precision, PrecisionMap, fetch, make_plan, resolve_format
from lowroll.planning.planner import warn_if_unlike_converted
from lowroll.weights import CalibratedScales, WeightShard, named_tensors, shards_of
from lowroll.weights.merge_error import IN_AN_ENGINE, RoundingLoss


def is_quantized(model: Model, config: Any) -> bool:
    """Whether a model's files say that they are. No weights are downloaded to find out."""
    return not isinstance(model, nn.Module) and bool(
        getattr(config, "quantization_config", None) or fetch(model, "hf_quant_config.json")
    )


def fingerprint(
    model: str,
    format: str | None,
    *,
    adapter: str | os.PathLike[str] | None = None,
    **options: object,
) -> str:
    """Changes with anything that could change an engine's results: files, settings or release."""
    config = fetch(model, "config.json")
    assert config
    files = sorted({config, *TensorFiles(model).paths.values()})
    everything = [version("lowroll"), identity_of(files), format, options]
    if format and isinstance(choices := resolve_format(format), PrecisionMap):
        everything.append(choices.fingerprint)
    if adapter is not None:
        everything.append(identity_of(adapter_files(adapter)))
    return hashlib.sha256(json.dumps(everything, sort_keys=True).encode()).hexdigest()[:32]


class ModelLoader:
    """A model's weights and stored scales, with the plan to hold them by."""

    def __init__(
        self, model: Model, hf_model: PreTrainedModel, precision: Precision, *, as_stored: bool
    ) -> None:
        """With `as_stored`, no format was named, so a quantized checkpoint keeps its own."""
        self._model = model
        self._checkpoint: Checkpoint | None = None
        self.scales = CalibratedScales()
        stored = None
        if is_quantized(model, hf_model.config):
            assert not isinstance(model, nn.Module)
            self._checkpoint = Checkpoint(model)
            if stored := self._checkpoint.stored_plan(make_plan(hf_model)):
                if as_stored and precision.selects_tensors:
                    raise LowrollError(
                        f"This model is stored in {stored.format}, so what is kept is settled. "
                        "Give a format to quantize it again, or start from the unquantized model."
                    )
                self.scales = self._checkpoint.scales(stored)
        if (
            stored
            and (as_stored or precision.format == stored.format)
            and not precision.selects_tensors
        ):
            self.plan = _with_activations(stored, precision.activations)
        else:
            self.scales = CalibratedScales(kv=self.scales.kv)
            self.plan = make_plan(hf_model, precision)
            warn_if_unlike_converted(self.plan, precision.format)

    def parts(self, loss: RoundingLoss) -> Iterator[WeightShard]:
        if isinstance(self._model, nn.Module):
            yield from shards_of(self.plan, named_tensors(self._model, loss))
            loss.warn(self.plan, IN_AN_ENGINE)
        else:
            yield from (self._checkpoint or Checkpoint(self._model)).parts(self.plan)


def _with_activations(plan: Plan, activations: str | None) -> Plan:
    if activations is None:
        return plan
    entries = (
        replace(e, activations=activations_for(e.scheme, activations)) if e.scheme else e
        for e in plan.entries
    )
    return replace(plan, entries=tuple(entries))
