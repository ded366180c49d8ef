"""Where what is known of kernels is kept: with the user's caches, never in the install folder."""

import hashlib
import os
from pathlib import Path


def cache_folder(package: Path, salt: bytes = b"") -> Path:
    """Named after all of a package's sources, which makes a stale entry impossible."""
    sources = b"".join(path.read_bytes() for path in sorted(package.glob("*.py")))
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(root).expanduser() / "lowroll" / hashlib.sha256(sources + salt).hexdigest()[:16]
