"""Opening a model for an engine: its configuration, its plan and the stream of its weights."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from os import PathLike

from torch import nn
from transformers import PreTrainedConfig

from lowroll import planning
from lowroll.checkpoint import Checkpoint
from lowroll.checkpoint.adapters import (
    adapter_files,
    adapter_folder,
    check_not_merged_in,
    load_with_adapter,
    read_base_info,
)
from lowroll.checkpoint.dialects import CONFIG_KEYS, read_quant_config
from lowroll.checkpoint.files import TensorFiles, file_signatures, is_folder
from lowroll.checkpoint.lora_files import read_lora
from lowroll.checkpoint.reader import check_before_download
from lowroll.errors import LowrollError
from lowroll.formats import activations_for
from lowroll.planning import Model, Plan, Precision, PrecisionMap
from lowroll.planning.head import with_int8_head
from lowroll.planning.planner import warn_if_unlike_converted
from lowroll.planning.publishers import check_fixed_settings
from lowroll.weights import CalibratedScales, WeightShard, named_tensors, shards_of
from lowroll.weights.lora import Lora
from lowroll.weights.merge_error import ENGINE_REMEDY, RoundingLoss

Folder = str | PathLike[str]


def is_quantized(model: Model, config: PreTrainedConfig) -> bool:
    """Say whether a model's files declare it quantized. No weights are downloaded to find out."""
    if isinstance(model, nn.Module):
        return False
    sections = (config, config.get_text_config())
    declared = any(getattr(section, key, None) for section in sections for key in CONFIG_KEYS)
    return bool(declared or planning.fetch(model, "hf_quant_config.json"))


def fingerprint(
    model: str, format: str | None, *, adapter: Folder | None = None, **options: object
) -> str:
    """Hash all that could change an engine's results: its files, its settings and the release."""
    config = planning.fetch(model, "config.json")
    assert config
    files = sorted({config, *TensorFiles(model).paths.values()})
    inputs = [version("lowroll"), file_signatures(files), format, options]
    if format and isinstance(precision_map := planning.resolve_format(format), PrecisionMap):
        inputs.append(precision_map.fingerprint)
    if adapter is not None:
        inputs.append(file_signatures(adapter_files(adapter)))
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


class ModelLoader:
    """A model that is ready to load: a folder, a Hub name or a module, with any adapter.

    Attributes:
        config: its configuration.
        hf_model: the transformers model, on the meta device.
        plan: the plan that a quantized checkpoint was written by if that fits, or else a new one.
        scales: the stored static scales that hold under this plan.
        lora: the adapters to apply unmerged, if there are any.
    """

    def __init__(
        self, model: Model, adapter: Folder | None, precision: Precision, as_stored: bool
    ) -> None:
        """Read and plan the model. `as_stored` means that no format was named."""
        self.config = planning.read_config(model)
        planning.family_of(self.config)  # refuses an unknown architecture before any download
        if not isinstance(model, nn.Module):
            check_fixed_settings(self.config)
            check_before_download(model, self.config)
            if as_stored and (declared := read_quant_config(model)):
                declared.check_group_sizes()
        folder = None if adapter is None else adapter_folder(adapter)
        self._model = model
        self.lora: Lora | None = None
        if folder and read_base_info(folder).merged:
            self._model = load_with_adapter(model, folder)
        elif folder:
            check_not_merged_in(model, folder)
            bf16_plan = planning.make_plan(planning.meta_model(self.config))
            self.lora = read_lora(folder, self.config, bf16_plan)
        if self._model is not model or not (isinstance(model, nn.Module) or is_folder(model)):
            # Only the weights show whether the LM head is tied, and now they may be fetched.
            self.config = planning.read_config(self._model, download=True)
        self.hf_model = planning.meta_model(self.config)

        self._checkpoint: Checkpoint | None = None
        self.scales = CalibratedScales.empty()
        if stored := self._stored_plan(precision, as_stored):
            self.plan = _with_activations(stored, precision.activations)
            if precision.quantize_head:
                self.plan = with_int8_head(self.plan)
        else:
            # Stored input scales belong to the stored format, but those of the KV cache still hold.
            self.scales = CalibratedScales(inputs={}, kv=self.scales.kv)
            self.plan = planning.make_plan(self.hf_model, precision)
            warn_if_unlike_converted(self.plan, precision.format)
        if self.lora and self.lora.base and not isinstance(model, nn.Module):
            self._checkpoint = self._checkpoint or Checkpoint(model)
            self.lora.check_base(self._checkpoint.fingerprints(self.plan))

    def _stored_plan(self, precision: Precision, as_stored: bool) -> Plan | None:
        """Open a quantized checkpoint and read its scales. Return its plan if that applies."""
        if isinstance(self._model, nn.Module) or not is_quantized(self._model, self.config):
            return None
        self._checkpoint = Checkpoint(self._model)
        if not (stored := self._checkpoint.stored_plan(planning.make_plan(self.hf_model))):
            return None
        if as_stored and precision.selects_tensors:
            raise LowrollError(
                f"This model is stored in {stored.format}, so what is kept is settled. "
                "Give a format to quantize it again, or start from the unquantized model."
            )
        self.scales = self._checkpoint.scales(stored)
        assert self._checkpoint.quant_config
        is_runnable = not self._checkpoint.quant_config.odd_group_size
        same_format = as_stored or (precision.format == stored.format and is_runnable)
        return stored if same_format and not precision.selects_tensors else None

    def shards(self, loss: RoundingLoss) -> Iterator[WeightShard]:
        """Stream the weights. `loss` measures what rounding takes from a merged adapter."""
        if isinstance(self._model, nn.Module):
            yield from shards_of(self.plan, named_tensors(self._model, loss))
            loss.warn(self.plan, ENGINE_REMEDY)
        else:
            yield from (self._checkpoint or Checkpoint(self._model)).shards(self.plan)


def _with_activations(plan: Plan, activations: str | None) -> Plan:
    """Change how a stored plan quantizes its inputs, if the caller named a way."""
    if activations is None:
        return plan
    entries = (
        replace(e, activations=activations_for(e.scheme, activations)) if e.scheme else e
        for e in plan.entries
    )
    return replace(plan, entries=tuple(entries))
