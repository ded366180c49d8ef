"""Updates through a folder that a sender and one engine can both reach.

The engine publishes `plan.json` and `state.json`. A sender writes `partial`, and renames it to
`<id>.update` when it is whole. The engine answers in `<id>.result`. Each side holds a lock, so the
other knows if it has died.
"""

import json
import os
import secrets
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lowroll.checkpoint.json_section import JsonSection
from lowroll.errors import LowrollError, short_message
from lowroll.sync.receiver import Receiver
from lowroll.sync.sender import BUSY, Sender, State, state_in

_POLL_SECONDS = 0.05
_MARK = "lowroll-updates"


def _publish(path: Path, data: bytes) -> None:
    (draft := path.with_name("draft")).write_bytes(data)
    draft.replace(path)


@contextmanager
def _worded(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LowrollError(f"Cannot use {folder} for updates: {short_message(error)}") from error


class Watcher(AbstractContextManager["Watcher"]):
    """Applies the updates that appear in a folder, on a thread of its own, until it is closed."""

    def __init__(self, receiver: Receiver, folder: str | os.PathLike[str]) -> None:
        self._receiver, self._folder = receiver, Path(folder).expanduser()
        self._lock = FileLock(self._folder / "engine.lock", thread_local=False)
        with _worded(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            if any(self._folder.iterdir()) and not (self._folder / _MARK).exists():
                raise LowrollError(f"{self._folder} holds other files. Give updates their own.")
            (self._folder / _MARK).touch()
            try:
                self._lock.acquire(timeout=1)  # a sender may be trying it
            except Timeout:
                raise LowrollError(f"Another engine watches {self._folder}.") from None
            for stale in self._folder.glob("*.update"):
                stale.unlink()
            _publish(self._folder / "plan.json", receiver.plan_document)
            self._told: State | None = None
            self._tell_state()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lowroll-watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def __exit__(self, *error: object) -> None:
        self.close()

    def _tell_state(self) -> None:
        if (state := self._receiver.state) != self._told:
            _publish(self._folder / "state.json", json.dumps(state.document()).encode())
            self._told = state

    def _watch(self) -> None:
        try:
            while not self._closed.wait(_POLL_SECONDS):
                self._tell_state()
                for update in self._folder.glob("*.update"):
                    self._apply(update)
        except OSError as error:
            warnings.warn(
                f"No longer watching {self._folder}: {short_message(error)}", stacklevel=1
            )
        finally:
            self._lock.release()

    def _apply(self, update: Path) -> None:
        result: dict[str, Any]
        try:
            with update.open("rb") as file:
                result = {"version": self._receiver.receive(file.read)}
        except (LowrollError, OSError) as error:
            result = {"error": str(error)}
        update.unlink(missing_ok=True)
        self._tell_state()
        _publish(update.with_suffix(".result"), json.dumps(result).encode())


class FolderSender(Sender):
    """What `lowroll.connect` gives for a folder. It can only sync."""

    _lag_seconds = 2.0  # state.json follows the engine a poll behind

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__()
        self._folder = Path(folder).expanduser()
        self._state()

    def _is_watched(self) -> bool:
        if not (self._folder / "state.json").is_file():
            return False
        try:
            with FileLock(self._folder / "engine.lock", timeout=0):
                return False
        except Timeout:
            return True

    def _state(self) -> State:
        with _worded(self._folder):
            if not self._is_watched():
                raise LowrollError(
                    f"No engine watches the folder {self._folder}. Start one with --watch-folder "
                    "or Engine.watch. A server's address begins with http://."
                )
        return state_in(JsonSection.read(self._folder / "state.json").values)

    def _plan_document(self) -> dict[str, Any]:
        return JsonSection.read(self._folder / "plan.json").values

    def _send(self, buckets: Iterator[bytes]) -> int:
        with _worded(self._folder):
            try:
                with FileLock(self._folder / "sender.lock", timeout=0):
                    return self._result(self._write(buckets))
            except Timeout:
                raise LowrollError(BUSY) from None

    def _write(self, buckets: Iterator[bytes]) -> Path:
        partial = self._folder / "partial"
        try:
            with partial.open("wb") as file:
                file.writelines(buckets)
            return partial.rename(self._folder / f"{secrets.token_hex(8)}.update")
        finally:
            partial.unlink(missing_ok=True)

    def _result(self, update: Path) -> int:
        path = update.with_suffix(".result")
        while not path.exists():
            time.sleep(_POLL_SECONDS)
            if not self._is_watched() and not path.exists():
                update.unlink(missing_ok=True)
                raise LowrollError(f"The engine that watched {self._folder} stopped in the update.")
        result = JsonSection.read(path)
        for each in self._folder.glob("*.result"):  # also those whose senders have died
            each.unlink()
        if error := result.get("error", str):
            raise LowrollError(error)
        return result.need("version", int)
