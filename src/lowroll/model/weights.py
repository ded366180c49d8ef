"""The weights that the kernels read: staged from a stream of shards, and swapped in whole."""

from collections.abc import Callable, Collection, Iterable
from functools import partial

import torch
from torch import Tensor

from lowroll.errors import LowrollError
from lowroll.formats import QuantizedTensor, Scheme
from lowroll.kernels import ActivationQuantizer, Kernels, StaticScale, Weight
from lowroll.model.adapters import AdapterPool, HeldAdapters, Rearrangement
from lowroll.planning import Entry, Plan, Role
from lowroll.planning.multimodal import name_translator, rename_plan
from lowroll.utils import memory
from lowroll.utils.memory import HOST
from lowroll.weights import CalibratedScales, WeightShard
from lowroll.weights.lora import Lora, fingerprinted, fingerprints
from lowroll.weights.quantizing import quantize_shard, with_overall_scales, write_shard

_Matrices = dict[str, list[Weight]]

_FP8_KV_SCHEME = Scheme(block=(None, None))


class ModelWeights:
    """A model's weights in the backend's layout, by their names in the transformers model.

    It is a `WeightSource` for the layers, and a `WeightStore` for a sync's receiver.

    Attributes:
        packed: each matrix's parts: one, or gate and up.
        matrices: the same, each with its adapter if it has one.
        adapters: the adapters in use, if there are any.
        fingerprints: what tells these weights from another model's of the same shapes.
        epoch: how many times the packed weights have been replaced.
        on_move: called when the kernels' arguments change although the weights are pinned.
        vectors: norms and biases, in fp32.
        is_pinned: whether new weights must be copied into the memory of the old, which CUDA
            graphs read.
        location: where the weights are: on `device`, or on the host while they are offloaded.
        reserve_bytes: what a second copy of the weights must leave free on a GPU.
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
        self.packed: _Matrices = {}
        self.matrices: _Matrices = {}
        self.adapters: HeldAdapters | None = None
        self.epoch = 0
        self.on_move: Callable[[], None] = lambda: None
        self.vectors: dict[str, Tensor] = {}
        self.is_pinned = False
        self.location = self.device
        self.reserve_bytes = 0
        self.input_scales: dict[str, StaticScale] = {}
        self.kv_scales: dict[str, tuple[StaticScale, StaticScale]] = {}
        self.input_quantizers: dict[str, ActivationQuantizer] = {}
        self.rearranged: dict[str, Rearrangement] = {}
        self.fused_calls: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {}
        self._retired: _Matrices = {}  # always on the host
        self._adapter_pool = AdapterPool(plan, self.rearranged)
        self.fingerprints: dict[str, str] = {}
        self._allocators: dict[tuple[str, ...], list[Callable[[], Weight]]] = {}  # by tied names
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
        parts = {id(part): part for matrix in self.packed.values() for part in matrix}
        held: list[Weight | Tensor] = [*parts.values(), *self.vectors.values()]
        return sum(each.nbytes for each in held) + (self.adapters.nbytes if self.adapters else 0)

    def rearrange(self, name: str, into_stacks: Rearrangement) -> None:
        """Hold a matrix as these stacks. Scales do not survive that, so it is dequantized."""
        self.rearranged[name] = into_stacks

    def round_input(self, name: str, x: Tensor) -> Tensor:
        """Quantize and dequantize the input of a matrix, if the plan asks for that."""
        return self.input_quantizers[name](x) if name in self.input_quantizers else x

    def cache_scales(self, attention: str, owner: str) -> tuple[StaticScale, ...]:
        """Return an attention module's key and value scales; none unless the cache is FP8."""
        if self.kv_format != "fp8":
            return ()
        fresh = StaticScale(_FP8_KV_SCHEME), StaticScale(_FP8_KV_SCHEME)
        # Servers read a pair of scales for every layer, so one that shares lists its owner's.
        return self.kv_scales.setdefault(attention, self.kv_scales.get(owner, fresh))

    @property
    def static_scales(self) -> list[StaticScale]:
        """Every scale that calibration sets."""
        kv_scales = {id(scale): scale for pair in self.kv_scales.values() for scale in pair}
        return [*self.input_scales.values(), *kv_scales.values()]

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
        for name, (k_scale, v_scale) in reversed(self.kv_scales.items()):  # so an owner's count
            k_scale.value, v_scale.value = scales.kv.get(name, (None, None))

    def stage(self, shards: Iterable[WeightShard]) -> Callable[[], None]:
        """Quantize a whole model beside the one in use. Return the function that swaps it in.

        It is quantized on the device, and staged there if it fits, or else on the host. Matrices
        that a swap retires on the host are filled by the next call: fresh memory would cost a third
        of a sync's time. A GPU's are freed at once.
        """
        if not self.packed:
            return self._stage(shards, self.device, {})
        needed = self.plan.bytes_after
        what, remedy = "staging the new weights", "Free some, or use a smaller format."
        if self.location != HOST:
            fits = needed + self.reserve_bytes <= memory.available_on(self.device)
            if fits or not self._is_movable:
                memory.require(needed, what, "Lower kv_cache_tokens.", self.device)
                return self._stage(shards, self.device, {})
        memory.require(0 if self._retired else needed, f"{what} on the host", remedy)
        return self._stage(shards, HOST, self._retired)

    def _stage(
        self, shards: Iterable[WeightShard], where: torch.device, spare: _Matrices
    ) -> Callable[[], None]:
        """Stage a model on a device, in the `spare` matrices there as far as they go."""
        matrices: _Matrices = {}
        vectors = {}
        originals = {}
        marks: dict[str, str] = {}
        marked = {entry.name for entry in fingerprinted(self.plan)}
        backend = self.kernels.base
        for shard, overall in with_overall_scales(self.plan, shards, backend, self.device):
            entry, values = shard.entry, shard.values
            if entry.name in marked and isinstance(values, Tensor):
                marks |= fingerprints([(entry, values)])
            if entry.name in self.rearranged:
                values = quantize_shard(shard, backend, overall).values
                original = values.clone() if isinstance(values, Tensor) else values
                originals[entry.name] = original.to(where)
                dequantized = values if isinstance(values, Tensor) else values.dequantize()
                dtype = torch.float32 if entry.scheme else entry.kept_as
                stacks = self.rearranged[entry.name](dequantized[0])
                matrices[entry.name] = self._pack_unquantized(entry.name, stacks, dtype, where)
            elif entry.is_matrix:
                if entry.name not in matrices:
                    parts = spare.get(entry.name) or self._allocate(entry, where)
                    matrices |= dict.fromkeys((entry.name, *entry.tied), parts)
                write_shard(matrices[entry.name][shard.part], shard, backend, overall)
            elif entry.role is not Role.TOWER:
                assert isinstance(values, Tensor)
                vectors[entry.name] = values.to(where, torch.float32, copy=True).contiguous()
                if entry.role is Role.SHARED_GATE:
                    gate = self._pack_unquantized(entry.name, [values[None]], torch.float32, where)
                    matrices[entry.name] = gate

        def swap() -> None:
            self._originals, self.fingerprints = originals, marks
            self.epoch += 1
            if self.adapters:  # they belonged to the old weights
                self._use_adapters(None)
            if where != self.location or (self.is_pinned and where == self.device):
                self._copy_in(matrices, vectors)
                if where == HOST:
                    self._retired = matrices
            else:
                self._replace(matrices, vectors, where)

        return swap

    def stage_adapters(self, lora: Lora) -> Callable[[], None]:
        """Check and copy adapters beside those in use. Return the function that swaps them in.

        They replace all of those, and the packed weights stay. As with matrices, the memory that a
        swap retires is filled by the next call.
        """
        lora.check_shapes(self.plan)
        lora.check_base(self.fingerprints)
        staged = self._adapter_pool.hold(lora, self.location)
        staged.attach(self.packed, self.kernels)  # refuses kernels that apply none

        def swap() -> None:
            in_use = self.adapters
            if self.is_pinned and in_use and in_use.fits(lora, self.device):
                in_use.fill(staged.lora)
            else:
                self._use_adapters(staged)
                self._adapter_pool.spare = in_use if self.location == HOST else None

        return swap

    def _use_adapters(self, adapters: HeldAdapters | None) -> None:
        self.fused_calls.clear()
        self.adapters = adapters
        self._attach_adapters()
        self.on_move()

    def _attach_adapters(self) -> None:
        adapters = self.adapters
        self.matrices = adapters.attach(self.packed, self.kernels) if adapters else self.packed

    def _copy_in(self, matrices: _Matrices, vectors: dict[str, Tensor]) -> None:
        """Copy staged weights into those in use, whose addresses stay the same."""
        self.fused_calls.clear()
        self._assign(self.packed, matrices)
        for name, vector in vectors.items():
            self.vectors[name].copy_(vector)

    def _assign(self, targets: _Matrices, sources: _Matrices) -> None:
        """Copy each matrix into its like, on any device. A tied one is copied once."""
        for name, *_ in self._allocators:
            for target, source in zip(targets[name], sources[name], strict=True):
                target.assign(source)

    def _replace(
        self, matrices: _Matrices, vectors: dict[str, Tensor], where: torch.device
    ) -> None:
        """Put other weights, which are on the device `where`, in the place of those in use."""
        self.fused_calls.clear()
        if self.location == HOST:
            self._retired = self.packed
        elif where == HOST:
            self._retired = {}  # they have been filled, and are now in use
        self.packed, self.vectors, self.location = matrices, vectors, where
        self._attach_adapters()

    def overwrite(self, shards: Iterable[WeightShard]) -> None:
        """Quantize a whole model into the memory of the one in use. An error leaves it broken."""
        swap = self._stage(shards, self.device, self.packed)
        swap()
        self.trim()

    def unload(self) -> _Matrices:
        """Let go of all weights, and return the matrices."""
        matrices = self.packed
        self.packed, self.matrices, self.vectors, self._originals = {}, {}, {}, {}
        return matrices

    def exchange_spare(self, matrices: _Matrices) -> _Matrices:
        """Keep these matrices on the host for the next update. Return those kept so far."""
        spare, self._retired = self._retired, matrices
        return spare

    def trim(self) -> None:
        """Free the retired matrices and adapters, which are kept for the next update."""
        self._retired = {}
        self._adapter_pool.spare = None

    def offload(self) -> None:
        """Move the weights to the host, unless they are there. An error changes nothing."""
        if self.location == HOST:
            return
        if not self._is_movable:
            raise LowrollError(
                f"The backend {self.kernels.name} cannot move its weights to the host, as they "
                "have no `assign` method."
            )
        needed = 0 if self._retired else self.nbytes
        memory.require(needed, "moving the weights to the host", "Free some of its memory.")
        self._move(HOST, self._retired)

    def restore(self) -> None:
        """Move offloaded weights back to the device. An error changes nothing."""
        if self.location != self.device:
            self._move(self.device, {})

    def _move(self, where: torch.device, spare: _Matrices) -> None:
        """Copy the weights to a device, into the `spare` matrices there, and use the copies."""
        matrices: _Matrices = {}
        for names in self._allocators:
            matrices |= dict.fromkeys(names, spare.get(names[0]) or self._empty(names, where))
        self._assign(matrices, self.packed)
        vectors = {name: vector.to(where) for name, vector in self.vectors.items()}
        # Only `read` needs these, and it takes them from anywhere.
        self._originals = {name: values.to(HOST) for name, values in self._originals.items()}
        if self.adapters:
            self.adapters = self._adapter_pool.hold(self.adapters.lora, where)
        self._replace(matrices, vectors, where)

    @property
    def _is_movable(self) -> bool:
        """Whether weights can be copied between devices. A third party's need not support it."""
        return all(hasattr(matrix[0], "assign") for matrix in self.packed.values())

    @property
    def is_readable(self) -> bool:
        """Whether `read` works. A third party's backend need not support it."""
        return all(hasattr(matrix[0], "read") for matrix in self.packed.values())

    def read(self, entry: Entry, part: int, expert: int) -> Tensor | QuantizedTensor:
        """Return one matrix [1, N, K], or a small tensor, as it was staged."""
        if not entry.is_matrix:
            return self.vectors[entry.name]
        if entry.name in self._originals:
            return self._originals[entry.name]
        return self.packed[entry.name][part].read(expert)

    def _allocate(self, entry: Entry, where: torch.device) -> list[Weight]:
        """Allocate each part of an entry, in the layout of the kernels that will read it."""
        owner = self.kernels.moe if entry.role is Role.EXPERTS else self.kernels.base
        dtype = entry.scheme or entry.kept_as
        quantizer = self.input_quantizers.get(entry.name)
        names = (entry.name, *entry.tied)
        allocate = partial(owner.allocate, entry.part_shape, dtype, quantizer)
        self._allocators[names] = [allocate] * entry.parts
        return self._empty(names, where)

    def _pack_unquantized(
        self, name: str, stacks: list[Tensor], dtype: torch.dtype, where: torch.device
    ) -> list[Weight]:
        """Hold stacks [E, N, K] as plain floats in the backend's layout."""
        shapes = [(count, rows, columns) for count, rows, columns in (s.shape for s in stacks)]
        self._allocators[(name,)] = [partial(self.kernels.base.allocate, s, dtype) for s in shapes]
        parts = self._empty((name,), where)
        for part, stack in zip(parts, stacks, strict=True):
            part.write(0, stack)
        return parts

    def _empty(self, names: tuple[str, ...], where: torch.device) -> list[Weight]:
        """Allocate the parts of the matrix that has these names, on a device."""
        with where:
            return [allocate() for allocate in self._allocators[names]]
