"""The transport that needs nothing but HTTP: lowroll's update stream, inside vLLM's requests."""

import base64
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowroll.errors import LowrollError
from lowroll.remote.vllm.session import PluginSession
from lowroll.sync import OutgoingUpdate, ReceiverState, Transport, frames
from lowroll.utils.files import translate_io_errors


@dataclass
class StreamTransport(Transport):
    """The transport that leaves an update in each of vLLM's workers, checked but not yet loaded."""

    session: PluginSession

    def state(self) -> ReceiverState:
        workers = self.session.call("lowroll_state")
        digests = {worker["digest"] for worker in workers}
        digest = digests.pop() if len(digests) == 1 else None  # a delta must fit every worker
        return ReceiverState.from_document(workers[0] | {"digest": digest})

    def plan_document(self) -> dict[str, Any]:
        return self.session.call("lowroll_plan")[0]

    def send(self, update: OutgoingUpdate) -> int:
        # The update goes by way of a file, so that nothing is sent until all has passed its checks.
        with translate_io_errors(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
            file.writelines(update.buckets())
            file.seek(0)
            self.session.start()
            try:
                while data := file.read(frames.BUCKET_BYTES):
                    self.session.post(data=base64.b64encode(data).decode())
                self.session.post(seal=True, defer=True)
            except BaseException:
                with suppress(LowrollError):  # or the next sender would wait for this one
                    self.session.call("lowroll_reset")
                raise
        self.session.close()
        return self.state().version
