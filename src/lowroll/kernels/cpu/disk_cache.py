"""Compiled kernels on disk: a file for each, which is used only if its checksum holds."""

import hashlib
import pickle
import sys
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.serialize import dumps

from lowroll.kernels import caching
from lowroll.utils.files import atomic_write

_CHECKSUM_BYTES = 32


@cache
def cache_folder() -> Path:
    """Find the cache. Numba's own key would miss a change to a file that a kernel calls into."""
    return caching.cache_folder("cpu", f"{numba.__version__} {sys.implementation.cache_tag}")


@cache
def _warn_once() -> None:
    warnings.warn(
        f"{cache_folder()} cannot be written, so lowroll's kernels are compiled anew in every "
        "process. Set NUMBA_CACHE_DIR to a writable folder.",
        stacklevel=1,
    )


class KernelCache(NullCache):
    """A replacement for Numba's cache, which hands LLVM whatever a crash or a full disk left."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}"

    def _path(self, signature: Any, codegen: Any) -> Path:
        key = hashlib.sha256(repr((signature, codegen.magic_tuple())).encode()).hexdigest()
        return cache_folder() / f"{self._name}-{key[:16]}.nbc"

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            data = self._path(signature, context.codegen()).read_bytes()
        except OSError:
            return None
        checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if hashlib.sha256(payload).digest() != checksum:
            return None
        context.refresh()
        return CompileResultCacheImpl.rebuild(None, context, pickle.loads(payload))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        assert not compiled.library.has_dynamic_globals, f"{self._name} holds an address"
        payload = dumps(CompileResultCacheImpl.reduce(None, compiled))
        try:
            cache_folder().mkdir(parents=True, exist_ok=True)
            with atomic_write(self._path(signature, compiled.codegen)) as draft:
                draft.write_bytes(hashlib.sha256(payload).digest() + payload)
        except OSError:
            _warn_once()
