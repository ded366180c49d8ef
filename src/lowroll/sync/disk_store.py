"""A whole model in the plan's formats, held on disk on its way into vLLM or SGLang."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import IO

import numpy as np
from torch import Tensor

from lowroll.errors import LowrollError
from lowroll.formats import QuantizedTensor
from lowroll.planning import Entry, Plan
from lowroll.sync import slots
from lowroll.utils.files import translate_io_errors
from lowroll.weights import WeightShard
from lowroll.weights.lora import Lora


class DiskWeightStore:
    """A `WeightStore` that holds the slots in an unnamed file in TMPDIR.

    Another engine loads weights in place, so an update is checked whole here before it gets any.
    """

    is_readable = True
    _file: IO[bytes]  # there from the first swap on

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._entries = slots.slots_of(plan)
        offsets = accumulate(map(slots.size_of, self._entries.values()), initial=0)
        self._offsets = dict(zip(self._entries, offsets, strict=False))

    def stage(self, shards: Iterable[WeightShard]) -> Callable[[], None]:
        """Quantize and check a whole model. Return the function that makes it the one held."""
        with translate_io_errors(Path(tempfile.gettempdir())):
            file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as it is held)
            for slot, data in slots.quantize_to_slots(self.plan, shards):
                file.seek(self._offsets[slot])
                file.write(data.data)
            file.flush()

        def swap() -> None:
            self._file = file

        return swap

    def stage_adapters(self, lora: Lora) -> Callable[[], None]:
        """Refuse adapters, which reach a server by its own routes."""
        raise LowrollError("This receiver takes whole weights, and no adapters by themselves.")

    def read(self, entry: Entry, part: int, expert: int) -> Tensor | QuantizedTensor:
        """Read one matrix [1, N, K], or a small tensor."""
        return self._read_shard(slots.Slot(entry.name, part, expert)).values

    def trim(self) -> None:
        """Do nothing, as no memory is kept for the next update."""

    def shards(self) -> Iterator[WeightShard]:
        """Read the whole model back, layer by layer."""
        return map(self._read_shard, self._entries)

    def _read_shard(self, slot: slots.Slot) -> WeightShard:
        entry = self._entries[slot]
        data = np.empty(slots.size_of(entry), np.uint8)
        self._file.seek(self._offsets[slot])
        self._file.readinto(data.data)  # type: ignore[attr-defined]
        return slots.to_shard(slot, entry, data)
