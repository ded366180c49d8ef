"""Reading safetensors weights one tensor at a time."""

import json
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from lowroll.checkpoint.parts import Part, parts_of
from lowroll.checkpoint.scales import Scales
from lowroll.errors import LowrollError, gist
from lowroll.planning import Plan, fetch

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# What has been read of a mapped file stays resident until it is closed, so it is opened afresh
# after this much.
_MAPPED_BYTES = 2**26


class Checkpoint:
    """The weights of a folder or a Hub model. Every file's header is checked at once."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self._names: dict[Path, list[str]] = {}
        for path in _weight_files(model):
            with _open(path) as file:
                # Older checkpoints stored the rotary frequencies, which follow from the config.
                names = file.offset_keys()
                self._names[path] = [n for n in names if not n.endswith(".rotary_emb.inv_freq")]

    def stored_plan(self, unquantized: Plan) -> Plan | None:
        """The plan that these files follow, given the model's `bf16` one; None if they are plain."""
        return None

    def parts(self, plan: Plan) -> Iterator[Part]:
        """All of the model's values as they are stored, placed in the entries of any plan of it."""
        return parts_of(plan, self)

    def scales(self, plan: Plan) -> Scales:
        """The calibrated scales that are stored."""
        return Scales()

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for path, names in self._names.items():
            unread = deque(names)
            while unread:
                with _open(path) as file:
                    mapped = 0
                    while unread and mapped < _MAPPED_BYTES:
                        name = unread.popleft()
                        tensor = file.get_tensor(name)
                        mapped += tensor.nbytes
                        yield name, tensor


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise LowrollError(
            f"The weight file {path} is truncated or damaged ({gist(error)}). "
            "Download or copy it again."
        ) from error


def _weight_files(model: str | os.PathLike[str]) -> list[Path]:
    if single := fetch(model, _SINGLE):
        return [single]
    index = fetch(model, _INDEX)
    if index is None:
        raise LowrollError(
            f"Found neither {_SINGLE} nor {_INDEX} for the model {os.fspath(model)!r}. Weights "
            "must be safetensors: lowroll never unpickles a .bin or .pt file."
        )
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise LowrollError(f"{index} is not an index of weights: {gist(error)}") from error
    files = []
    for name in names:
        if not isinstance(name, str) or Path(name).name != name:
            raise LowrollError(f"{index} names {name!r}, which is not a file beside it.")
        if (path := fetch(model, name)) is None:
            raise LowrollError(f"The weight file {name}, listed in {index}, is missing.")
        files.append(path)
    return files
