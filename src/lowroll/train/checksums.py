"""The checksums of a checkpoint's tensor files, which are verified before a run resumes."""

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open

from lowroll.checkpoint.files import TensorFiles
from lowroll.checkpoint.json_section import JsonSection
from lowroll.errors import LowrollError, short_message
from lowroll.train.ranks import Ranks


def _tensor_files(folder: Path) -> list[Path]:
    return sorted(folder.rglob("*.safetensors"))


def _describe(path: Path) -> dict[str, Any]:
    status = path.stat()
    return {"size": status.st_size, "xxh3_128": _checksum(path, status.st_ctime_ns, status.st_ino)}


@lru_cache(maxsize=4096)
def _checksum(path: Path, *version: int) -> str:
    """Read a file only once, as long as it has not changed."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def record(folder: Path, ranks: Ranks) -> dict[str, dict[str, Any]]:
    """Describe each file by its path within the folder. Every rank calls this, and reads some."""
    own = _tensor_files(folder)[ranks.index :: ranks.count]
    return dict(
        sorted(ranks.gather([(p.relative_to(folder).as_posix(), _describe(p)) for p in own]))
    )


def fault(folder: Path, recorded: dict[str, dict[str, Any]]) -> str | None:
    """Say what is wrong with the first damaged file. Without a record, only headers can show it."""
    found = {path.relative_to(folder).as_posix(): path for path in _tensor_files(folder)}
    for name, expected in recorded.items():
        if name not in found:
            return f"{name} is missing"
        if (size := found[name].stat().st_size) != expected["size"]:
            return f"{name} has {size:,} bytes, not {expected['size']:,}"
        if _describe(found[name]) != expected:
            return f"{name} fails its checksum"
    for path in found.values():
        try:
            safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            return f"{path.name} cannot be read ({short_message(error)})"
    try:
        JsonSection.read(folder / "config.json")
        TensorFiles(folder)
    except LowrollError as error:
        return str(error).removesuffix(".")
    return None
