"""The tensors that a plan's entries are written as, and the encoding of shards into them.

`convert`, a trainer's saves and the updates for external engines all go through this module.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lowroll.checkpoint import TensorHeader, WeightStorage
from lowroll.checkpoint.decoding import STORAGE_DTYPES, codes_dtypes
from lowroll.checkpoint.dialects import Dialect, QuantRule, Suffixes, fp8, is_divisor, mxfp4
from lowroll.checkpoint.dialects.compressed_tensors import SHAPE_SUFFIX
from lowroll.checkpoint.inventory import parents_on_disk
from lowroll.formats import QuantizedTensor
from lowroll.planning import Entry, Plan, Role
from lowroll.planning.modules import experts_module, module_of
from lowroll.weights import CalibratedScales, WeightShard
from lowroll.weights.mapping import WeightMapping, saved_mappings, written_mappings

Constants = dict[TensorHeader, float]
"""Tensors that are filled with one calibrated scale each, which is given as a multiplier."""


class TensorChunk(NamedTuple):
    """All of an output tensor, or some of its experts from `start` on."""

    name: str
    values: Tensor
    start: int = 0


@dataclass(frozen=True)
class OutputWeight:
    """One weight as it is written.

    Attributes:
        mapping: where it lies in the plan.
        headers: its one tensor if it is kept; else its codes, its scale and any global scale.
        storage: the arrangement of its codes and scales; None if it is kept.
        input_scale: its static input scale, if it has one.
    """

    mapping: WeightMapping
    headers: list[TensorHeader]
    storage: WeightStorage | None = None
    input_scale: Constants = field(default_factory=dict)

    @property
    def constant_headers(self) -> list[TensorHeader]:
        """Its tensors that do not depend on its values: any input scale, and any stored shape."""
        return [*self.input_scale, *self._shapes]

    @property
    def _shapes(self) -> dict[TensorHeader, tuple[int, ...]]:
        """The tensor that gives each matrix's rows and columns, if its integers are packed."""
        if not (self.storage and self.storage.in_words):
            return {}
        name = module_of(self.mapping.tensor.name) + SHAPE_SUFFIX
        return {TensorHeader(name, torch.int64, (*self.storage.stack, 2)): self.storage.shape[-2:]}

    def encode(self, start: int, parts: list[Tensor | QuantizedTensor]) -> Iterator[TensorChunk]:
        """Encode the experts from `start` on, given a stack of them for each part."""
        quantized = [part for part in parts if isinstance(part, QuantizedTensor)]
        if quantized:
            assert self.storage
            tensors = [self.storage.from_codes(self._fuse([part.codes for part in quantized]))]
            tensors.append(self._fuse([part.scale for part in quantized]))
            for header in self.headers[2:]:
                (part,) = quantized  # a weight with a global scale is never written fused
                assert part.global_scale is not None
                must_invert = part.inverted != is_divisor(header.name)
                tensors.append(1 / part.global_scale if must_invert else part.global_scale)
        else:
            dtype = self.headers[0].dtype
            values = self._fuse([part.to(dtype) for part in parts if isinstance(part, Tensor)])
            tensors = [values.mT if self.mapping.transposed else values]
        for header, tensor in zip(self.headers, tensors, strict=True):
            yield TensorChunk(header.name, tensor, start)
        if start == 0:
            yield from encode_constants(self.input_scale)
            for header, shape in self._shapes.items():
                values = torch.tensor(shape, dtype=header.dtype, device="cpu")
                yield TensorChunk(header.name, values.expand(header.shape))

    def _fuse(self, parts: list[Tensor]) -> Tensor:
        """Join [..., N, K] for each of gate and up into one [..., 2N, K]."""
        if len(parts) == 1:
            return parts[0]
        return torch.stack(parts, dim=-2 if self.mapping.entry.interleaved else -3).flatten(-3, -2)


def output_weights(
    plan: Plan,
    dialect: Dialect | None,
    scales: CalibratedScales,
    kept_dtype: Callable[[Entry], torch.dtype],
) -> dict[str, list[OutputWeight]]:
    """Decide the weights that each entry is written as, by the entry's name."""
    unstacked = unstacked_modules(plan, dialect)
    outputs = {}
    for entry in plan.entries:
        mappings = written_mappings(entry, unstacked)
        if entry.scheme:
            assert dialect
            suffixes = _suffixes(
                dialect, QuantRule(entry.scheme, entry.activations), plan.model_type
            )
            outputs[entry.name] = [
                _quantized_output(m, dialect, suffixes, scales) for m in mappings
            ]
        else:
            dtype = kept_dtype(entry)
            outputs[entry.name] = [
                OutputWeight(m, [TensorHeader(m.tensor.name, dtype, m.tensor.shape)])
                for m in mappings
            ]
    return outputs


def unstacked_modules(plan: Plan, dialect: Dialect | None) -> set[str]:
    """Find the quantized experts that are written as a matrix for each expert and projection.

    Servers read the scales of a stack only if it is one projection, [E, N, K], named like a linear
    layer's weight. Every dialect but gpt-oss's therefore takes other stacks apart.
    """
    modules = set()
    for entry in plan.entries:
        if entry.scheme and entry.role is Role.EXPERTS and dialect is not mxfp4:
            saved = saved_mappings(entry)[0]
            is_one_projection = len(saved.parts) == 1 and not saved.transposed
            if not (is_one_projection and saved.tensor.name.endswith(".weight")):
                modules.add(experts_module(entry))
    return modules


def _suffixes(dialect: Dialect, rule: QuantRule, model_type: str) -> Suffixes:
    """Choose the ends of the names of a quantized weight's tensors."""
    suffixes = dialect.suffixes(rule)
    if model_type == "deepseek_v4" and dialect is fp8 and rule.scheme.is_block_fp8:
        # As published. On Hopper, SGLang dequantizes wo_a, and drops scales of any other name.
        return suffixes._replace(scale=".scale")
    return suffixes


def _quantized_output(
    mapping: WeightMapping, dialect: Dialect, suffixes: Suffixes, scales: CalibratedScales
) -> OutputWeight:
    """Decide the names, dtypes and shapes of a quantized weight's codes and scales."""
    entry = mapping.entry
    scheme = entry.scheme
    assert scheme
    names = Suffixes(*(module_of(mapping.tensor.name) + s for s in suffixes))
    storage = WeightStorage.for_mapping(mapping, scheme, names.codes)
    overall_shape = storage.stack or _scalar_shape(dialect)
    scale_shape = overall_shape if scheme.is_per_tensor else storage.scale_shapes[0]
    if scheme.is_per_channel and not dialect.KEEPS_UNIT_AXIS:
        scale_shape = scale_shape[:-1]
    headers = [
        TensorHeader(names.codes, codes_dtypes(storage)[0], storage.codes_shape),
        TensorHeader(names.scale, STORAGE_DTYPES[scheme.scale_type][0], scale_shape),
    ]
    if scheme.has_global_scale:
        headers.append(TensorHeader(names.global_scale, torch.float32, overall_shape))
    if entry.activations != "static":
        return OutputWeight(mapping, headers, storage)
    input_scale = TensorHeader(names.input_scale, torch.float32, overall_shape)
    return OutputWeight(mapping, headers, storage, {input_scale: scales.inputs[entry.group]})


def _scalar_shape(dialect: Dialect) -> tuple[int, ...]:
    return (1,) if dialect.KEEPS_UNIT_AXIS else ()


def output_kv_scales(plan: Plan, dialect: Dialect | None, scales: CalibratedScales) -> Constants:
    """Decide the tensors that the KV cache's scales are written as."""
    if dialect is None:
        return {}
    on_disk = parents_on_disk(plan)
    return {
        TensorHeader(on_disk[module] + suffix, torch.float32, _scalar_shape(dialect)): scale
        for module, pair in scales.kv.items()
        for suffix, scale in zip(dialect.KV_SUFFIXES, pair, strict=True)
    }


def encode_shards(
    outputs: Sequence[OutputWeight], shards: Iterable[WeightShard]
) -> Iterator[TensorChunk]:
    """Encode shards that are in the plan's formats. A part waits for any that it is fused with."""
    by_position = {
        (output.mapping.entry.name, output.mapping.tensor.expert, part): output
        for output in outputs
        for part in output.mapping.parts
    }
    pending: dict[tuple[str, int], dict[int, Tensor | QuantizedTensor]] = {}
    for shard in shards:
        name = shard.entry.name
        if output := by_position.get((name, None, shard.part)):
            routed = [(output, shard.first_expert, shard.values)]
        else:  # each expert is a weight of its own
            routed = [
                (by_position[name, shard.first_expert + i, shard.part], 0, shard.values[i : i + 1])
                for i in range(shard.values.shape[0])
            ]
        for output, start, values in routed:
            key = output.mapping.tensor.name, start
            parts = pending.setdefault(key, {})
            parts[shard.part] = values
            if len(parts) == len(output.mapping.parts):
                del pending[key]
                yield from output.encode(start, [parts[i] for i in output.mapping.parts])


def encode_constants(constants: Constants) -> Iterator[TensorChunk]:
    """Fill each tensor with its scale, or with the reciprocal where the dialect divides."""
    for header, multiplier in constants.items():
        values = torch.full(header.shape, multiplier, dtype=torch.float32)
        yield TensorChunk(header.name, 1 / values if is_divisor(header.name) else values)
