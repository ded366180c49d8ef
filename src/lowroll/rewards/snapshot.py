"""Copying an episode's environment to a reward's worker, as far as it can be copied."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NoReturn

MAX_ATTRIBUTE_BYTES = 2**22


class Snapshot:
    """An object's class and attributes, which a worker unpickles as such an object.

    Environments often hold a connection or a lock. An attribute that cannot be copied fails only
    the reward that uses it. If the class cannot be imported there, the attributes come without it.
    """

    def __init__(self, original: object) -> None:
        state = object.__getstate__(original)  # None, the attributes, or those and the slots
        parts: Any = state if isinstance(state, tuple) else [state]
        self._class = _dump(type(original))
        self._attributes = {k: _dump(value) for part in parts for k, value in (part or {}).items()}

    def __reduce__(self) -> tuple[Callable[..., object], tuple[Any, ...]]:
        return _restore, (self._class, self._attributes)


class _LeftOut:
    """What stands in for an attribute that could not be copied. Using it raises."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"The environment's {self._name!r} cannot be pickled, or is over "
            f"{MAX_ATTRIBUTE_BYTES >> 20} MiB, so a reward's process lacks it. Use it in the "
            "environment's get_reward()."
        )

    __getattr__ = __getitem__ = __call__ = __bool__ = __len__ = __eq__ = __str__ = _refuse
    __enter__ = __exit__ = _refuse


def _dump(value: object) -> bytes:
    """Pickle a value, or return no bytes if that fails or gives too many."""
    with suppress(Exception):  # The user's objects may raise anything.
        if len(data := pickle.dumps(value)) <= MAX_ATTRIBUTE_BYTES:
            return data
    return b""


def _restore(pickled_class: bytes, attributes: dict[str, bytes]) -> object:
    try:
        restored = object.__new__(pickle.loads(pickled_class))
    except Exception:
        restored = SimpleNamespace()
    for name, data in attributes.items():
        try:
            value = pickle.loads(data)
        except Exception:
            value = _LeftOut(name)
        object.__setattr__(restored, name, value)
    return restored
