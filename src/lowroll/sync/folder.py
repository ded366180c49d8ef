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
from lowroll.sync.frames import OutgoingUpdate
from lowroll.sync.receiver import BUSY, Conflict, Receiver, ReceiverState
from lowroll.sync.sender import Sender, Transport, UpdateInfo
from lowroll.utils.files import write_text_atomically
from lowroll.weights import Policy

_POLL_SECONDS = 0.05
_MARKER = "lowroll-updates"  # an empty file, which shows that a folder is ours


@contextmanager
def _translate_os_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LowrollError(f"Cannot use {folder} for updates: {short_message(error)}") from error


class FolderWatcher(AbstractContextManager["FolderWatcher"]):
    """The engine's end: a thread that applies the updates in a folder, until it is closed."""

    def __init__(self, receiver: Receiver, folder: str | os.PathLike[str]) -> None:
        self._receiver = receiver
        self._folder = Path(folder).expanduser()
        self._lock = FileLock(self._folder / "engine.lock", thread_local=False)
        self._published: ReceiverState | None = None
        with _translate_os_errors(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            if any(self._folder.iterdir()) and not (self._folder / _MARKER).exists():
                raise LowrollError(f"{self._folder} holds other files. Give updates their own.")
            (self._folder / _MARKER).touch()
            try:
                self._lock.acquire(timeout=1)  # a sender may be trying it
            except Timeout:
                raise LowrollError(f"Another engine watches {self._folder}.") from None
            for stale in self._folder.glob("*.update"):
                stale.unlink()
            write_text_atomically(self._folder / "plan.json", receiver.plan_document.decode())
            self._publish_state()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lowroll-watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop watching, once any update in progress has ended."""
        self._closed.set()
        self._thread.join()

    def __exit__(self, *error: object) -> None:
        self.close()

    def _publish_state(self) -> None:
        if (state := self._receiver.state) != self._published:
            write_text_atomically(self._folder / "state.json", json.dumps(state.document()))
            self._published = state

    def _watch(self) -> None:
        try:
            while not self._closed.wait(_POLL_SECONDS):
                self._publish_state()
                for update in self._folder.glob("*.update"):
                    self._apply(update)
        except OSError as error:
            message = f"No longer watching {self._folder}: {short_message(error)}"
            warnings.warn(message, stacklevel=1)
        finally:
            self._lock.release()

    def _apply(self, update: Path) -> None:
        """Give an update to the receiver, and publish the new state before the answer."""
        try:
            with update.open("rb") as file:
                result = json.dumps({"version": self._receiver.receive(file.read)})
        except (LowrollError, OSError) as error:
            result = json.dumps({"error": str(error)})
        update.unlink(missing_ok=True)
        self._publish_state()
        write_text_atomically(update.with_suffix(".result"), result)


class FolderTransport(Transport):
    """The sender's end, which writes each update as a file and waits for the engine's answer."""

    lag_seconds = 2.0  # state.json follows the engine a poll behind

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).expanduser()
        self.state()  # refuses a folder that no engine watches

    def state(self) -> ReceiverState:
        with _translate_os_errors(self._folder):
            if not self._is_watched():
                raise LowrollError(
                    f"No engine watches the folder {self._folder}. Start one with --watch-folder "
                    "or Engine.watch. A server's address begins with http://."
                )
        return ReceiverState.from_document(JsonSection.read(self._folder / "state.json").values)

    def plan_document(self) -> dict[str, Any]:
        return JsonSection.read(self._folder / "plan.json").values

    def send(self, update: OutgoingUpdate) -> int:
        with _translate_os_errors(self._folder):
            try:
                with FileLock(self._folder / "sender.lock", timeout=0):
                    return self._wait_for_result(self._write(update))
            except Timeout:
                raise Conflict(BUSY) from None

    def _write(self, update: OutgoingUpdate) -> Path:
        """Write an update under its final name. It need not outlast a crash, so has no fsync."""
        partial = self._folder / "partial"
        try:
            with partial.open("wb") as file:
                file.writelines(update.buckets())
            return partial.rename(self._folder / f"{secrets.token_hex(8)}.update")
        finally:
            partial.unlink(missing_ok=True)

    def _is_watched(self) -> bool:
        """Say whether a living engine holds the folder's lock."""
        if not (self._folder / "state.json").is_file():
            return False
        try:
            with FileLock(self._folder / "engine.lock", timeout=0):
                return False
        except Timeout:
            return True

    def _wait_for_result(self, update: Path) -> int:
        """Wait for the engine's answer, and return the version or raise the engine's error."""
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
        return result.require("version", int)


class FolderClient:
    """A connection to the engine that watches a folder, as `lowroll.connect` returns it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._sender = Sender(FolderTransport(folder))

    @property
    def last_update(self) -> UpdateInfo | None:
        """The latest update from this connection that landed, if one has."""
        return self._sender.last_update

    def sync(self, policy: Policy, *, running: str = "wait", delta: bool = True) -> int:
        """Replace the engine's weights, as `Sender.sync` describes, and return their version."""
        return self._sender.sync(policy, running=running, delta=delta)
