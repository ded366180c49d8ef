"""The tensors that another engine loads: what `convert` would write, as a stream."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from lowroll.checkpoint import Checkpoint
from lowroll.checkpoint.dialects import DIALECTS, read_declaration
from lowroll.checkpoint.files import TensorHeader
from lowroll.checkpoint.json_section import JsonSection
from lowroll.checkpoint.writer.encoding import (
    Plain,
    Quantized,
    Write,
    constant,
    kv_constants,
    places_for,
    route,
    unstacked_modules,
)
from lowroll.checkpoint.writer.shard_files import SHARD_SIZE, ShardFiles
from lowroll.errors import LowrollError, short_message
from lowroll.planning import Plan, Role, make_plan, meta_model, read_config
from lowroll.planning.plan_document import from_document, to_document
from lowroll.utils.files import translate_io_errors, write_text_atomically
from lowroll.weights import CalibratedScales, WeightShard

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Layout:
    """How a checkpoint holds a model. New weights keep its calibrated `scales`."""

    plan: Plan
    dialect: str | None
    scales: CalibratedScales

    @classmethod
    def of(cls, model: str | os.PathLike[str]) -> "Layout":
        """From a checkpoint, or from the file that `save` wrote. Of BF16, the config is enough."""
        if os.fspath(model).lower().endswith(".json"):
            return cls._read(Path(model).expanduser())
        plain = make_plan(meta_model(read_config(model)))
        if (declaration := read_declaration(model)) is None:
            return cls(plain, None, CalibratedScales())
        checkpoint = Checkpoint(model)
        plan = checkpoint.stored_plan(plain) or plain
        return cls(plan, declaration.dialect, checkpoint.scales(plan))

    @classmethod
    def _read(cls, path: Path) -> "Layout":
        values = JsonSection.read(path).values
        if (version := values.get("layout_version")) is None:
            raise LowrollError(f"{path} is not a layout. `lowroll layout` writes one.")
        if version != FORMAT_VERSION:
            raise LowrollError(f"{path} is from a later release of lowroll. Upgrade it.")
        try:
            scales = CalibratedScales.from_document(values["scales"])
            layout = cls(from_document(values["plan"]), values["dialect"], scales)
            layout.headers  # noqa: B018 (whatever is lacking shows here)
        except (LookupError, TypeError, ValueError, AttributeError, AssertionError) as error:
            raise LowrollError(f"The layout {path} is damaged: {short_message(error)}") from error
        return layout

    def save(self, path: Path) -> None:
        document = {"layout_version": FORMAT_VERSION, "dialect": self.dialect}
        whole = document | {"scales": self.scales.document(), "plan": to_document(self.plan)}
        with translate_io_errors(path):
            write_text_atomically(path, json.dumps(whole, separators=(",", ":")))

    @cached_property
    def _outputs(self) -> dict[str, Plain | Quantized]:
        dialect = DIALECTS[self.dialect] if self.dialect else None
        unstacked, outputs = unstacked_modules(self.plan, dialect), dict[str, Plain | Quantized]()
        for entry in (entry for entry in self.plan.entries if entry.role is not Role.TOWER):
            for place in places_for(entry, unstacked):
                if place.piece.rearranged:
                    raise LowrollError(
                        f"transformers rearranges {place.piece.name} in a way that lowroll cannot "
                        "undo, so it cannot be sent to another engine."
                    )
                if entry.scheme:
                    assert dialect
                    outputs[place.piece.name] = Quantized(place, dialect)
                else:
                    dtype = entry.kept_as if entry.is_matrix else torch.float32
                    outputs[place.piece.name] = Plain(place, dtype)
        return outputs

    def _input_scale(self, output: Plain | Quantized) -> list[tuple[TensorHeader, float]]:
        entry = output.place.entry
        if isinstance(output, Quantized) and entry.activations == "static":
            return [(output.input_scale(), self.scales.inputs[entry.group])]
        return []

    @cached_property
    def _kv_scales(self) -> list[tuple[TensorHeader, float]]:
        return kv_constants(self.plan, DIALECTS[self.dialect], self.scales) if self.dialect else []

    @cached_property
    def headers(self) -> dict[str, TensorHeader]:
        headers = [
            header
            for output in self._outputs.values()
            for header in (*output.headers(), *(own for own, _ in self._input_scale(output)))
        ]
        return {header.name: header for header in (*headers, *(h for h, _ in self._kv_scales))}

    def _writes(self, parts: Iterable[WeightShard]) -> Iterator[Write]:
        for place, first, halves in route([out.place for out in self._outputs.values()], parts):
            output = self._outputs[place.piece.name]
            yield from output.writes(first, halves)
            if first == 0:
                yield from (constant(*each) for each in self._input_scale(output))
        yield from (constant(*each) for each in self._kv_scales)

    def tensors(self, parts: Iterable[WeightShard]) -> Iterator[tuple[str, Tensor]]:
        """For parts that are in the plan's formats. Each tensor comes as soon as it is whole."""
        slices: dict[str, dict[int, Tensor]] = {}
        for name, values, first in self._writes(parts):
            header, own = self.headers[name], slices.setdefault(name, {})
            own[first] = values.flatten()
            if sum(map(len, own.values())) == math.prod(header.shape):
                pieces = [piece for _, piece in sorted(slices.pop(name).items())]
                whole = torch.cat(pieces) if len(pieces) > 1 else pieces[0].contiguous()
                yield name, whole.view(header.dtype).view(header.shape)

    def write(self, parts: Iterable[WeightShard], folder: Path) -> None:
        """As safetensors files."""
        shards = ShardFiles(self.headers.values(), SHARD_SIZE)
        shards.create(folder)
        try:
            for each in self._writes(parts):
                shards.write(folder, *each)
        finally:
            shards.close(sync=True)
