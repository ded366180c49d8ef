"""The key and folder of the kernel cache, which lies with the user's caches, not in the install."""

import hashlib
import os
from pathlib import Path

_ROOT = Path(__file__).parents[1]
# Every backend compiles in constants and code from these, and is checked against the reference.
_SHARED_SOURCES = ("routing.py", "formats/*.py", "kernels/*.py", "kernels/reference/*.py")


def cache_folder(backend: str, versions: str) -> Path:
    """Name a folder after all of a backend's sources, and the versions of what compiles them."""
    patterns = (*_SHARED_SOURCES, f"kernels/{backend}/**/*.py")
    paths = sorted(path for pattern in patterns for path in _ROOT.glob(pattern))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, paths)) + versions.encode())
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(root).expanduser() / "lowroll" / digest.hexdigest()[:16]
