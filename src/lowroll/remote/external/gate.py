"""The gate that holds a connection's requests back during an update."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class RequestGate:
    """A gate that holds this connection's requests back during an update."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._in_flight = 0
        self._is_closed = False

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Wait until the gate is open, and count a request as in flight."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_closed)
            self._in_flight += 1
        try:
            yield
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify_all()

    @contextmanager
    def closed(self, drain: bool) -> Iterator[None]:
        """Admit no request. With `drain`, first wait for those in flight."""
        try:
            with self._changed:
                self._is_closed = True
                self._changed.wait_for(lambda: not (drain and self._in_flight))
            yield
        finally:
            with self._changed:
                self._is_closed = False
                self._changed.notify_all()
