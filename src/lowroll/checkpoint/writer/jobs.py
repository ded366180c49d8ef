"""A conversion as a list of jobs. The tensors that each fills are known before any of them runs.

An interrupted conversion records how many jobs are done, so their order is a stored format.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import tee

import torch

from lowroll.checkpoint import Checkpoint, Inventory, StoredWeight, TensorHeader, WeightStorage
from lowroll.checkpoint.decoding import decode, read_scale
from lowroll.checkpoint.reader import fused_groups
from lowroll.checkpoint.writer import encoding
from lowroll.checkpoint.writer.encoding import OutputWeight, TensorChunk
from lowroll.checkpoint.writer.merge import Unmerged
from lowroll.checkpoint.writer.spec import OutputSpec
from lowroll.formats import QuantizedTensor
from lowroll.kernels import backend_for, check_finite
from lowroll.planning import Entry
from lowroll.weights import CalibratedScales, WeightShard, quantize_weights
from lowroll.weights.merge_error import UpdateSums

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class WriteJob:
    """The work of filling some tensors, whole.

    Attributes:
        chunks: a generator of their values. Nothing is read or quantized until it is consumed.
    """

    headers: list[TensorHeader]
    chunks: Iterator[TensorChunk]

    @property
    def nbytes(self) -> int:
        return sum(header.nbytes for header in self.headers)


@dataclass(frozen=True)
class WritePlanner:
    """The planner of the jobs that turn a checkpoint into the output that `spec` describes.

    Matrices are quantized on `device`. All else is done on the host.

    Attributes:
        unmerged: the checkpoint without its adapter, if the cost of rounding is to be measured.
        update_sums: where that goes, by fused group, as each job ends.
    """

    checkpoint: Checkpoint
    inventory: Inventory
    spec: OutputSpec
    device: torch.device = _HOST
    unmerged: Unmerged | None = None
    update_sums: dict[str, UpdateSums] = field(default_factory=dict)

    def jobs(self, scales: CalibratedScales) -> Iterator[WriteJob]:
        """Yield a job for each fused group of matrices, each other tensor and the KV scales."""
        spec = self.spec
        outputs = encoding.output_weights(spec.plan, spec.dialect, scales, self._kept_dtype)
        for entries in fused_groups(spec.plan):
            if all(e.is_matrix and not any(p.rearranged for p in e.pieces) for e in entries):
                group = [output for entry in entries for output in outputs[entry.name]]
                headers = [header for output in group for header in output.headers]
                headers += [header for output in group for header in output.constant_headers]
                yield WriteJob(headers, self._quantize(entries, group))
            else:
                for entry in entries:
                    weights = self.checkpoint.drop_tied_copies(self.inventory.by_entry[entry.name])
                    yield from map(self._passthrough_job, weights)
        yield from map(self._passthrough_job, self.inventory.unexpected)
        if spec.kv_format == "fp8":
            kv_scales = encoding.output_kv_scales(spec.plan, spec.dialect, scales)
            yield WriteJob(list(kv_scales), encoding.encode_constants(kv_scales))

    def _kept_dtype(self, entry: Entry) -> torch.dtype:
        """Choose a kept matrix's dtype: the source's, BF16 if that is quantized, fp32 if mixed."""
        weights = self.inventory.by_entry[entry.name]
        dtypes = {torch.bfloat16 if w.quantized else w.header.dtype for w in weights}
        return dtypes.pop() if len(dtypes) == 1 else torch.float32

    def _quantize(self, entries: list[Entry], outputs: list[OutputWeight]) -> Iterator[TensorChunk]:
        if self.unmerged and any(entry.name in self.unmerged.adapted for entry in entries):
            shards = self._measured(entries, self.unmerged.checkpoint)
        else:
            shards = self._rounded(entries, self._read_group(entries, self.checkpoint))
        yield from encoding.encode_shards(outputs, shards)

    def _rounded(
        self, entries: list[Entry], shards: Iterator[WeightShard]
    ) -> Iterator[WeightShard]:
        """Quantize a fused group's shards, and bring them to the host."""
        plan = replace(self.spec.plan, entries=tuple(entries))
        device = self.device if any(entry.scheme for entry in entries) else _HOST
        for shard in quantize_weights(plan, shards, backend_for(device), device):
            yield replace(shard, values=shard.values.to(_HOST))

    def _measured(self, entries: list[Entry], unmerged: Checkpoint) -> Iterator[WeightShard]:
        """Round a group that has an adapter, and beside it the same group without."""
        # A scale that the group shares changes, even for those in it that have no adapter.
        shares_scale = any(e.scheme and e.scheme.has_overall_scale for e in entries)
        base, to_round = tee(self._read_group(entries, unmerged))
        merged, to_write = tee(self._read_group(entries, self.checkpoint, shares_scale))
        streams = base, merged, self._rounded(entries, to_round), self._rounded(entries, to_write)
        dtypes = {entry.name: self._kept_dtype(entry) for entry in entries if not entry.scheme}
        sums = UpdateSums()
        for shards in zip(*streams, strict=True):
            assert len({(s.entry.name, s.first_expert, s.part) for s in shards}) == 1
            dtype = dtypes.get(shards[0].entry.name, torch.float32)
            exact, rounded = shards[:2], shards[2:]
            sums.add(*(s.floats for s in exact), *(s.floats.to(dtype) for s in rounded))
            yield shards[-1]
        self.update_sums[entries[0].group] = sums

    def _read_group(
        self, entries: list[Entry], checkpoint: Checkpoint, must_requantize: bool = False
    ) -> Iterator[WeightShard]:
        """Stream a fused group from a source, dequantized if its codes cannot be kept."""
        must_requantize = must_requantize or self._lacks_shared_scale(entries)
        for entry in entries:
            for shard in checkpoint.read(self.inventory.by_entry[entry.name]):
                if must_requantize and isinstance(shard.values, QuantizedTensor):
                    shard = replace(shard, values=shard.values.dequantize())
                yield shard

    def _lacks_shared_scale(self, entries: list[Entry]) -> bool:
        """Say whether a fused group must share an overall scale, and does not yet in the source."""
        scheme = entries[0].scheme
        if not scheme or not scheme.has_overall_scale:
            return False
        weights = [weight for entry in entries for weight in self.inventory.by_entry[entry.name]]
        if not all(w.quantized and w.rule and w.rule.scheme == scheme for w in weights):
            return True
        shared: dict[int, float] = {}
        for weight in weights:
            header = weight.global_scale or weight.scale
            assert header
            assert weight.mapping
            storage = WeightStorage.of(weight)
            scales = read_scale(self.checkpoint.tensors, header)
            for expert, scale in storage.overall_by_expert(scales, weight.mapping.experts):
                if shared.setdefault(expert, scale) != scale:
                    return True
        return False

    def _passthrough_job(self, weight: StoredWeight) -> WriteJob:
        """Plan the copy of a tensor that is never quantized here. If it was, it becomes BF16."""
        name = weight.name
        pieces = weight.mapping.entry.pieces if weight.mapping else ()
        if len(pieces) == 1 and not pieces[0].rearranged:
            name = pieces[0].name  # as transformers saves it, whatever the source calls it
        if weight.quantized:
            header = TensorHeader(name, torch.bfloat16, WeightStorage.of(weight).shape)
            return WriteJob([header], self._dequantize(weight, name))
        return WriteJob([replace(weight.header, name=name)], self._copy(weight, name))

    def _copy(self, weight: StoredWeight, name: str) -> Iterator[TensorChunk]:
        tensor = self.checkpoint.tensors.read(weight.name)
        if weight.mapping and tensor.is_floating_point() and tensor.itemsize > 1:
            check_finite(tensor, weight.name)
        yield TensorChunk(name, tensor)

    def _dequantize(self, weight: StoredWeight, name: str) -> Iterator[TensorChunk]:
        for expert in range(WeightStorage.of(weight).num_experts):
            for part in decode(weight, self.checkpoint.tensors, range(expert, expert + 1)):
                yield TensorChunk(name, part.dequantize().bfloat16(), expert)
