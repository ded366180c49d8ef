"""The weights that the kernels read: staged from a stream of shards, and swapped in whole."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from lowroll.formats import QuantizedTensor, Scheme
from lowroll.kernels import ActivationQuantizer, Kernels, StaticScale, Weight
from lowroll.planning import Entry, Plan, Role
from lowroll.planning.multimodal import name_translator, rename_plan
from lowroll.weights import CalibratedScales, WeightShard, quantize_weights

Rearrangement = Callable[[Tensor], list[Tensor]]
"""A function that cuts a matrix [N, K] into the stacks that a layer multiplies by."""

_FP8_KV_SCHEME = Scheme(block=(None, None))


class WeightSource(Protocol):
    """The table in which layers look up their weights, by name, at every call.

    The engine uses `ModelWeights`. Exact mode's `TrainedWeights` adds gradients, and the analysis
    has a source that picks each matrix from one of several formats.
    """

    plan: Plan
    kernels: Kernels

    @property
    def matrices(self) -> Mapping[str, Sequence[Any]]:
        """The parts of each matrix, as `kernels` take them: one, or gate and up."""

    @property
    def vectors(self) -> Mapping[str, Tensor]:
        """Norms and biases, in fp32."""

    def round_input(self, name: str, x: Tensor) -> Tensor:
        """Quantize and dequantize the input of a matrix, if the plan asks for that."""

    def cache_scales(self, attention: str) -> tuple[StaticScale, ...]:
        """Return an attention module's key and value scales; none unless the cache is FP8."""

    def rearrange(self, name: str, into_stacks: Rearrangement) -> None:
        """Ask, before any weights are loaded, that a matrix be held as these stacks."""


class ModelWeights:
    """A model's weights in the backend's layout, by their names in the transformers model.

    It is a `WeightSource` for the layers, and a `WeightStore` for a sync's receiver.

    Attributes:
        matrices: each matrix's parts: one, or gate and up.
        vectors: norms and biases, in fp32.
        is_pinned: whether new weights must be copied into the memory of the old, which CUDA
            graphs read.
        input_scales: the static activation scales, by fused group. A sync keeps them.
        kv_scales: the scales of an FP8 cache's keys and values, by attention module, also kept.
        input_quantizers: the quantizer of each matrix whose activations are quantized.
        rearranged: the function that cuts up each matrix that is held as other stacks.
        fused_calls: the calls that fused layers have bound to these weights. A swap drops them.
    """

    def __init__(self, plan: Plan, kernels: Kernels, kv_format: str) -> None:
        self.plan = plan
        self.kernels = kernels
        self.kv_format = kv_format
        self.device = kernels.device
        self.matrices: dict[str, list[Weight]] = {}
        self.vectors: dict[str, Tensor] = {}
        self.is_pinned = False
        self.input_scales: dict[str, StaticScale] = {}
        self.kv_scales: dict[str, tuple[StaticScale, StaticScale]] = {}
        self.input_quantizers: dict[str, ActivationQuantizer] = {}
        self.rearranged: dict[str, Rearrangement] = {}
        self.fused_calls: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {}
        self._retired: dict[str, list[Weight]] = {}
        self._originals: dict[str, Tensor | QuantizedTensor] = {}  # of rearranged matrices
        for entry in plan.entries:
            if entry.scheme and (scheme := entry.scheme.for_inputs(entry.activations)):
                static = None
                if entry.activations == "static":
                    static = self.input_scales.setdefault(entry.group, StaticScale(scheme))
                quantizer = ActivationQuantizer(kernels.base.round_inputs, scheme, static)
                self.input_quantizers[entry.name] = quantizer

    def empty_like(self, names: Collection[str]) -> "ModelWeights":
        """Make unloaded weights with the same plan and kernels. Static scales are shared.

        They are for the model whose tensors have these names. That may be this model, its text
        part, or a multimodal model of which it is the text part.
        """
        rename = name_translator(names)
        other = ModelWeights(rename_plan(self.plan, names), self.kernels, self.kv_format)
        other.input_scales = {rename(name): scale for name, scale in self.input_scales.items()}
        other.kv_scales = {rename(name): pair for name, pair in self.kv_scales.items()}
        other.input_quantizers = {rename(name): q for name, q in self.input_quantizers.items()}
        return other

    @property
    def nbytes(self) -> int:
        """The memory that the weights take. A tied matrix counts once."""
        parts = {id(part): part for matrix in self.matrices.values() for part in matrix}
        held: list[Weight | Tensor] = [*parts.values(), *self.vectors.values()]
        return sum(each.nbytes for each in held)

    def rearrange(self, name: str, into_stacks: Rearrangement) -> None:
        """Hold a matrix as these stacks. Scales do not survive that, so it is dequantized."""
        self.rearranged[name] = into_stacks

    def round_input(self, name: str, x: Tensor) -> Tensor:
        """Quantize and dequantize the input of a matrix, if the plan asks for that."""
        return self.input_quantizers[name](x) if name in self.input_quantizers else x

    def cache_scales(self, attention: str) -> tuple[StaticScale, ...]:
        """Return an attention module's key and value scales; none unless the cache is FP8."""
        if self.kv_format != "fp8":
            return ()
        fresh = StaticScale(_FP8_KV_SCHEME), StaticScale(_FP8_KV_SCHEME)
        return self.kv_scales.setdefault(attention, fresh)

    @property
    def static_scales(self) -> list[StaticScale]:
        """Every scale that calibration sets."""
        return [*self.input_scales.values(), *(s for pair in self.kv_scales.values() for s in pair)]

    @property
    def scales(self) -> CalibratedScales:
        """The values of the static scales that have one."""
        inputs = {name: scale.value for name, scale in self.input_scales.items() if scale.value}
        pairs = self.kv_scales.items()
        kv = {name: (k.value, v.value) for name, (k, v) in pairs if k.value and v.value}
        return CalibratedScales(inputs, kv)

    @scales.setter
    def scales(self, scales: CalibratedScales) -> None:
        for name, scale in self.input_scales.items():
            scale.value = scales.inputs.get(name)
        for name, (k_scale, v_scale) in self.kv_scales.items():
            k_scale.value, v_scale.value = scales.kv.get(name, (None, None))

    def stage(self, shards: Iterable[WeightShard]) -> Callable[[], None]:
        """Quantize a whole model beside the one in use. Return the function that swaps it in.

        The matrices that a swap retires are filled by the next call: fresh memory would cost a
        third of a sync's time.
        """
        matrices: dict[str, list[Weight]] = {}
        vectors = {}
        originals = {}
        for shard in quantize_weights(self.plan, shards, self.kernels.base, self.device):
            entry, values = shard.entry, shard.values
            if entry.name in self.rearranged:
                originals[entry.name] = values.clone() if isinstance(values, Tensor) else values
                dequantized = values if isinstance(values, Tensor) else values.dequantize()
                dtype = torch.float32 if entry.scheme else entry.kept_as
                stacks = self.rearranged[entry.name](dequantized[0])
                matrices[entry.name] = [self._pack_unquantized(stack, dtype) for stack in stacks]
            elif entry.is_matrix:
                if entry.name not in matrices:
                    parts = self._retired.get(entry.name) or self._allocate(entry)
                    matrices |= dict.fromkeys((entry.name, *entry.tied), parts)
                matrices[entry.name][shard.part].write(shard.first_expert, values)
            elif entry.role is not Role.TOWER:
                assert isinstance(values, Tensor)
                vectors[entry.name] = values.to(torch.float32, copy=True).contiguous()
                if entry.role is Role.SHARED_GATE:
                    matrices[entry.name] = [self._pack_unquantized(values[None], torch.float32)]

        def swap() -> None:
            self._originals = originals
            self.fused_calls.clear()
            if self.is_pinned:
                self._copy_in(matrices, vectors)
                self._retired = matrices
            else:
                self._retired = self.matrices
                self.matrices, self.vectors = matrices, vectors

        return swap

    def _copy_in(self, matrices: dict[str, list[Weight]], vectors: dict[str, Tensor]) -> None:
        """Copy staged weights into those in use, whose addresses CUDA graphs hold."""
        for name, parts in matrices.items():
            for in_use, staged in zip(self.matrices[name], parts, strict=True):
                in_use.assign(staged)
        for name, vector in vectors.items():
            self.vectors[name].copy_(vector)

    def overwrite(self, shards: Iterable[WeightShard]) -> None:
        """Quantize a whole model into the memory of the one in use. An error leaves it broken."""
        self._retired = self.matrices
        swap = self.stage(shards)
        swap()
        self.trim()

    def trim(self) -> None:
        """Free the retired matrices, which are kept for the next update."""
        self._retired = {}

    @property
    def staging_bytes(self) -> int:
        """The further memory that `stage` will take."""
        return 0 if self._retired else self.plan.bytes_after

    @property
    def is_readable(self) -> bool:
        """Whether `read` works. A third party's backend need not support it."""
        return all(hasattr(matrix[0], "read") for matrix in self.matrices.values())

    def read(self, entry: Entry, part: int, expert: int) -> Tensor | QuantizedTensor:
        """Return one matrix [1, N, K], or a small tensor, as it was staged."""
        if not entry.is_matrix:
            return self.vectors[entry.name]
        if entry.name in self._originals:
            return self._originals[entry.name]
        return self.matrices[entry.name][part].read(expert)

    def _allocate(self, entry: Entry) -> list[Weight]:
        """Allocate each part of an entry, in the layout of the kernels that will read it."""
        owner = self.kernels.moe if entry.role is Role.EXPERTS else self.kernels.base
        dtype = entry.scheme or entry.kept_as
        quantizer = self.input_quantizers.get(entry.name)
        with self.device:
            return [owner.allocate(entry.part_shape, dtype, quantizer) for _ in range(entry.parts)]

    def _pack_unquantized(self, stack: Tensor, dtype: torch.dtype) -> Weight:
        """Hold a stack [E, N, K] as plain floats in the backend's layout."""
        count, rows, columns = stack.shape
        with self.device:
            weight = self.kernels.base.allocate((count, rows, columns), dtype)
        weight.write(0, stack)
        return weight
