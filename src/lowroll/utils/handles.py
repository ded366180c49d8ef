"""The base of objects that cannot be pickled, because they hold locks or compiled code."""

from typing import ClassVar, NoReturn, Self

from lowroll.errors import NotCopyable


class Handle:
    """An object that refuses pickling and deep copies. A shallow copy shares all of its state."""

    _not_copyable: ClassVar[str]

    def __getstate__(self) -> NoReturn:
        raise NotCopyable(self._not_copyable)

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other
