"""A whole model in the plan's formats, held on disk on its way to another engine."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from lowroll.formats import QuantizedTensor
from lowroll.kernels import select_backend
from lowroll.planning import Entry, Plan
from lowroll.sync import slots
from lowroll.sync.slots import Slot
from lowroll.utils.files import translate_io_errors
from lowroll.weights import WeightShard, quantize_weights


class Spool:
    """Stands in for an engine's weights behind a `Receiver`. Its file is in TMPDIR, unnamed."""

    is_readable, staging_bytes, device = True, 0, torch.device("cpu")

    def __init__(self, plan: Plan) -> None:
        self.plan, self._slots = plan, slots.slots_of(plan)
        starts = accumulate(map(slots.size_of, self._slots.values()), initial=0)
        self._starts = dict(zip(self._slots, starts, strict=False))
        self._file: IO[bytes] | None = None

    def stage(self, parts: Iterable[WeightShard]) -> Callable[[], None]:
        """Quantize and check a whole model. Returns the function that makes it the one held."""
        with translate_io_errors(Path(tempfile.gettempdir())):
            file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as it is held)
            for slot, data in slots.slots_in(
                quantize_weights(self.plan, parts, select_backend("cpu"))
            ):
                file.seek(self._starts[slot])
                file.write(data.data)
            file.flush()

        def swap() -> None:
            self._file = file

        return swap

    def trim(self) -> None:
        """Nothing is kept for the next update."""

    def _part(self, slot: Slot) -> WeightShard:
        assert self._file
        self._file.seek(self._starts[slot])
        data = np.empty(slots.size_of(entry := self._slots[slot]), np.uint8)
        self._file.readinto(data.data)  # type: ignore[attr-defined]
        return slots.to_part(slot, entry, data)

    def read(self, entry: Entry, half: int, expert: int) -> Tensor | QuantizedTensor:
        return self._part(Slot(entry.name, half, expert)).values

    def parts(self) -> Iterator[WeightShard]:
        """Layer by layer."""
        return map(self._part, self._slots)
