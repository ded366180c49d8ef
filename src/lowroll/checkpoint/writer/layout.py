"""The tensors that an external engine loads: what `convert` would write, as a stream."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowroll.checkpoint import Checkpoint, TensorHeader, WeightStorage
from lowroll.checkpoint.dialects import DIALECTS, Dialect, read_quant_config
from lowroll.checkpoint.dialects.compressed_tensors import packs_integers
from lowroll.checkpoint.writer import encoding
from lowroll.checkpoint.writer.shard_files import SHARD_SIZE, ShardFiles
from lowroll.errors import LowrollError, short_message
from lowroll.planning import Entry, Plan, Role, make_plan, meta_model, read_config
from lowroll.planning.plan_document import from_document, to_document
from lowroll.utils.documents import DocumentFormat
from lowroll.utils.files import translate_io_errors, write_text_atomically
from lowroll.weights import CalibratedScales, ShardSplitter, WeightShard, quantize_on_own_device
from lowroll.weights.policy import NamedTensors


@dataclass(frozen=True)
class _LayoutFile:
    """The keys of a layout file. Its plan is a document with a version of its own."""

    dialect: str | None
    scales: CalibratedScales
    plan: dict[str, Any]


_FORMAT = DocumentFormat("a layout by `lowroll layout`", _LayoutFile, version_key="layout_version")


@dataclass(frozen=True)
class Layout:
    """The way in which a checkpoint holds a model. New weights keep its calibrated `scales`."""

    plan: Plan
    dialect: Dialect | None
    scales: CalibratedScales

    @classmethod
    def load(cls, model: str | os.PathLike[str]) -> "Layout":
        """Read the layout of a checkpoint, or a file that `save` wrote. BF16 needs no weights."""
        if os.fspath(model).lower().endswith(".json"):
            return cls._read_file(Path(model).expanduser())
        bf16_plan = make_plan(meta_model(read_config(model)))
        if (quant_config := read_quant_config(model)) is None:
            return cls(bf16_plan, None, CalibratedScales.empty())
        quant_config.check_group_sizes()
        checkpoint = Checkpoint(model)
        plan = checkpoint.stored_plan(bf16_plan) or bf16_plan
        _check_packing(checkpoint, plan)
        return cls(plan, DIALECTS[quant_config.dialect], checkpoint.scales(plan))

    @classmethod
    def _read_file(cls, path: Path) -> "Layout":
        file = _FORMAT.read(path)
        try:
            dialect = DIALECTS[file.dialect] if file.dialect else None
            layout = cls(from_document(file.plan), dialect, file.scales)
            layout.headers  # noqa: B018 (a plan that does not fit the dialect or scales fails here)
        except (LookupError, TypeError, ValueError, AttributeError, AssertionError) as error:
            raise LowrollError(f"The layout {path} is damaged: {short_message(error)}") from error
        return layout

    def save(self, path: Path) -> None:
        """Write a layout file, which `load` can read without building the model."""
        dialect = self.dialect.NAME if self.dialect else None
        fields = {"dialect": dialect, "scales": asdict(self.scales), "plan": to_document(self.plan)}
        with translate_io_errors(path):
            write_text_atomically(path, json.dumps(_FORMAT.stamp(fields), separators=(",", ":")))

    def for_vllm_reload(self) -> "Layout":
        """Add an input scale of 1 to each of modelopt's weights in NVFP4 with BF16 inputs.

        vLLM ignores those scales, but its reload waits for them. Without them, every rank would
        hold all of an update, unsharded, until its end.
        """
        if self.dialect is not DIALECTS["modelopt"]:
            return self
        entries = []
        inputs = dict(self.scales.inputs)
        for entry in self.plan.entries:
            is_weight_only = entry.scheme and entry.activations == "none"
            entries.append(replace(entry, activations="static") if is_weight_only else entry)
            if is_weight_only:
                inputs[entry.group] = 1.0
        plan = replace(self.plan, entries=tuple(entries))
        return Layout(plan, self.dialect, replace(self.scales, inputs=inputs))

    @cached_property
    def _outputs(self) -> list[encoding.OutputWeight]:
        """The weights that are sent: all but those of a vision or audio tower."""
        by_entry = encoding.output_weights(self.plan, self.dialect, self.scales, _engine_dtype)
        entries = (entry for entry in self.plan.entries if entry.role is not Role.TOWER)
        outputs = [output for entry in entries for output in by_entry[entry.name]]
        for output in outputs:
            if output.mapping.tensor.rearranged:
                raise LowrollError(
                    f"transformers rearranges {output.mapping.tensor.name} in a way that lowroll "
                    "cannot undo, so it cannot be sent to another engine."
                )
        return outputs

    @cached_property
    def _kv_scales(self) -> encoding.Constants:
        return encoding.output_kv_scales(self.plan, self.dialect, self.scales)

    @cached_property
    def headers(self) -> dict[str, TensorHeader]:
        """The header of every tensor that is sent, by its name."""
        headers = [
            h for output in self._outputs for h in (*output.headers, *output.constant_headers)
        ]
        return {header.name: header for header in (*headers, *self._kv_scales)}

    @cached_property
    def splitter(self) -> ShardSplitter:
        """The splitter of a policy into the plan's shards."""
        return ShardSplitter(self.plan)

    def quantize(self, tensors: NamedTensors) -> Iterator[WeightShard]:
        """Turn a policy's tensors into shards in the plan's formats, on the policy's device."""
        return quantize_on_own_device(self.plan, self.splitter.split(tensors))

    def _encode(self, shards: Iterable[WeightShard]) -> Iterator[encoding.TensorChunk]:
        yield from encoding.encode_shards(self._outputs, shards)
        yield from encoding.encode_constants(self._kv_scales)

    def tensors(self, shards: Iterable[WeightShard]) -> Iterator[tuple[str, Tensor]]:
        """Turn shards in the plan's formats into named tensors, each as soon as it is whole."""
        pending: dict[str, dict[int, Tensor]] = {}
        for name, values, start in self._encode(shards):
            header = self.headers[name]
            chunks = pending.setdefault(name, {})
            chunks[start] = values.flatten()
            if sum(map(len, chunks.values())) == math.prod(header.shape):
                ordered = [chunk for _, chunk in sorted(pending.pop(name).items())]
                whole = torch.cat(ordered) if len(ordered) > 1 else ordered[0].contiguous()
                yield name, whole.view(header.dtype).view(header.shape)

    def write(self, shards: Iterable[WeightShard], folder: Path) -> None:
        """Write shards in the plan's formats as safetensors files."""
        files = ShardFiles(folder, self.headers.values(), SHARD_SIZE)
        files.create()
        files.write_all(self._encode(shards))


def _check_packing(checkpoint: Checkpoint, plan: Plan) -> None:
    """Refuse integers that are packed where an update's would not be, or the reverse."""
    if not any(entry.scheme and entry.scheme.is_integer for entry in plan.entries):
        return
    for weight in checkpoint.inventory(plan).expected:
        if (rule := weight.rule) and weight.quantized:
            is_packed = WeightStorage.of(weight).in_words
            if is_packed != packs_integers(rule.scheme, rule.activations):
                raise LowrollError(
                    f"{weight.header.name} is {weight.header}, but lowroll would send it "
                    f"{'unpacked' if is_packed else 'packed'}. Serve the output of "
                    f"`lowroll convert --format {rule.scheme.name}` instead."
                )


def _engine_dtype(entry: Entry) -> torch.dtype:
    if not entry.dtype.is_floating_point:  # a table of expert ids
        return entry.dtype
    return entry.kept_as if entry.is_matrix else torch.float32
