"""The weights that the kernels read: built from a stream of parts, and replaced whole."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lowroll.formats import QuantizedTensor, Scheme
from lowroll.kernels import ActivationQuantizer, Kernels, StaticScale, Weight
from lowroll.planning import Entry, Plan, Role, meta_model, read_config
from lowroll.planning.wrappers import renamed, renaming
from lowroll.weights import CalibratedScales, WeightShard, quantize_weights

_FP8_CACHE = Scheme(block=(None, None))


class ModelWeights:
    """Every layer looks its weights up here, by their names in the stock model.

    Attributes:
        matrices: each matrix's parts, in the backend's layout: one, or gate and up.
        vectors: norms and biases, in fp32.
        input_scales: static activation scales, by fused group. They outlast any sync.
        kv_scales: likewise those of an FP8 cache's keys and values, by attention module.
        is_pinned: whether new weights must be copied into the memory of the old, which CUDA
            graphs read.
        roundings: what is done to the input of each matrix whose activations are quantized.
        rearranged: how each matrix that is held as other stacks is cut into them.
        bound: what layers have prepared from the weights in use, by their names. A swap drops it.
    """

    def __init__(self, plan: Plan, kernels: Kernels, kv_format: str) -> None:
        self.plan, self.kv_format = plan, kv_format
        self.kernels, self.backend, self.device = kernels, kernels.base, kernels.device
        self.matrices: dict[str, list[Weight]] = {}
        self.vectors: dict[str, Tensor] = {}
        self.is_pinned = False
        self.input_scales: dict[str, StaticScale] = {}
        self.kv_scales: dict[str, tuple[StaticScale, StaticScale]] = {}
        self.input_quantizers: dict[str, ActivationQuantizer] = {}
        self.rearranged: dict[str, Callable[[Tensor], list[Tensor]]] = {}
        self.bound: dict[str, Any] = {}
        self._retired: dict[str, list[Weight]] = {}
        self._originals: dict[str, Tensor | QuantizedTensor] = {}
        for entry in plan.entries:
            if entry.scheme and (scheme := entry.scheme.for_inputs(entry.activations)):
                static = None
                if entry.activations == "static":
                    static = self.input_scales.setdefault(entry.group, StaticScale(scheme))
                self.input_quantizers[entry.name] = ActivationQuantizer(
                    self.backend.round_inputs, scheme, static
                )

    def blank(self, model: nn.Module | None = None) -> "ModelWeights":
        """Make room for other weights that are held alike. Static scales are shared, not copied.

        They are named as in `model`, which may be this model's text part, or have it as its own.
        """
        own = {entry.name for entry in self.plan.entries}
        names = own if model is None else meta_model(read_config(model)).state_dict().keys()
        rename = renaming(names)
        other = ModelWeights(renamed(self.plan, names), self.kernels, self.kv_format)
        other.input_scales = {rename(name): each for name, each in self.input_scales.items()}
        other.kv_scales = {rename(name): each for name, each in self.kv_scales.items()}
        other.input_quantizers = {
            rename(name): each for name, each in self.input_quantizers.items()
        }
        return other

    @property
    def nbytes(self) -> int:
        parts = {id(part): part for matrix in self.matrices.values() for part in matrix}
        held: list[Weight | Tensor] = [*parts.values(), *self.vectors.values()]
        return sum(each.nbytes for each in held)

    def rearrange(self, name: str, into_stacks: Callable[[Tensor], list[Tensor]]) -> None:
        """Hold a matrix as these stacks instead. Scales do not survive that, so it is decoded."""
        self.rearranged[name] = into_stacks

    def round_input(self, name: str, x: Tensor) -> Tensor:
        return self.input_quantizers[name](x) if name in self.input_quantizers else x

    def cache_scales(self, attention: str) -> tuple[StaticScale, ...]:
        """An attention module's key and value scales; none for a BF16 cache."""
        if self.kv_format != "fp8":
            return ()
        fresh = StaticScale(_FP8_CACHE), StaticScale(_FP8_CACHE)
        return self.kv_scales.setdefault(attention, fresh)

    @property
    def static_scales(self) -> list[StaticScale]:
        return [*self.input_scales.values(), *(s for pair in self.kv_scales.values() for s in pair)]

    @property
    def scales(self) -> CalibratedScales:
        inputs = {name: scale.value for name, scale in self.input_scales.items() if scale.value}
        pairs = {
            name: (keys.value, values.value) for name, (keys, values) in self.kv_scales.items()
        }
        return CalibratedScales(inputs, {name: (k, v) for name, (k, v) in pairs.items() if k and v})

    @scales.setter
    def scales(self, scales: CalibratedScales) -> None:
        for name, scale in self.input_scales.items():
            scale.value = scales.inputs.get(name)
        for name, (keys, values) in self.kv_scales.items():
            keys.value, values.value = scales.kv.get(name, (None, None))

    def stage(self, parts: Iterable[WeightShard]) -> Callable[[], None]:
        """Take a whole model, apart from the one in use. Returns the function that swaps it in.

        The matrices that a swap retires are filled by the next call: fresh memory would cost a
        third of a sync's time.
        """
        matrices: dict[str, list[Weight]] = {}
        vectors, originals = {}, {}
        for part in quantize_weights(self.plan, parts, self.backend, self.device):
            entry, values = part.entry, part.values
            if entry.name in self.rearranged:
                originals[entry.name] = values.clone() if isinstance(values, Tensor) else values
                whole = values.dequantize() if isinstance(values, QuantizedTensor) else values
                dtype = torch.float32 if entry.scheme else entry.kept_as
                stacks = self.rearranged[entry.name](whole[0])
                matrices[entry.name] = [self._plain(stack, dtype) for stack in stacks]
            elif entry.is_matrix:
                if entry.name not in matrices:
                    halves = self._retired.get(entry.name) or self._allocate(entry)
                    matrices |= dict.fromkeys((entry.name, *entry.tied), halves)
                matrices[entry.name][part.half].write(part.first, values)
            elif entry.role is not Role.TOWER:
                assert isinstance(values, Tensor)
                vectors[entry.name] = values.to(torch.float32, copy=True).contiguous()
                if entry.role is Role.SHARED_GATE:
                    matrices[entry.name] = [self._plain(values[None], torch.float32)]

        def swap() -> None:
            self._originals, self.bound = originals, {}
            if self.is_pinned:
                self._assign(matrices, vectors)
            else:
                self._retired, self.matrices, self.vectors = self.matrices, matrices, vectors

        return swap

    def _assign(self, matrices: dict[str, list[Weight]], vectors: dict[str, Tensor]) -> None:
        held: Any
        for name, parts in matrices.items():
            for held, staged in zip(self.matrices[name], parts, strict=True):
                held.assign(staged)
        for name, vector in vectors.items():
            self.vectors[name].copy_(vector)
        self._retired = matrices

    def overwrite(self, parts: Iterable[WeightShard]) -> None:
        """Take a whole model into the memory of the one in use, which an error leaves broken."""
        self._retired = self.matrices
        self.stage(parts)()
        self.trim()

    def trim(self) -> None:
        self._retired = {}

    @property
    def staging_bytes(self) -> int:
        """The further memory that `stage` will take."""
        return 0 if self._retired else self.plan.bytes_after

    @property
    def is_readable(self) -> bool:
        """A third party's weights need not be."""
        return all(hasattr(matrix[0], "read") for matrix in self.matrices.values())

    def read(self, entry: Entry, half: int, expert: int) -> Tensor | QuantizedTensor:
        """One matrix [1, N, K], or a small tensor, as it was given."""
        if not entry.is_matrix:
            return self.vectors[entry.name]
        if entry.name in self._originals:
            return self._originals[entry.name]
        return self.matrices[entry.name][half].read(expert)

    def _allocate(self, entry: Entry) -> list[Weight]:
        backend = self.kernels.moe if entry.role is Role.EXPERTS else self.backend
        storage, rounding = entry.scheme or entry.kept_as, self.input_quantizers.get(entry.name)
        with self.device:
            return [
                backend.allocate(entry.part_shape, storage, rounding) for _ in range(entry.parts)
            ]

    def _plain(self, stack: Tensor | QuantizedTensor, dtype: torch.dtype) -> Weight:
        count, rows, columns = stack.shape
        with self.device:
            weight = self.backend.allocate((count, rows, columns), dtype)
        weight.write(0, stack)
        return weight
