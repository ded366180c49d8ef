"""Writing a response's JSON, on worker threads so that the event loop stays free."""

import io
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

from anyio import CapacityLimiter, to_thread

from lowroll.engine.requests import SampleRequest
from lowroll.server.choices import ChoiceBuilder
from lowroll.server.errors import JSON_ENCODER, APIError
from lowroll.server.protocol import AnyCompletionRequest, ChatCompletionRequest

_BATCH_BYTES = 2**16  # A response writes this much, and then lets others have the thread.
_LONG_CHOICE_TOKENS = 256


@dataclass
class ResponseWriter:
    """The writer of one request's response. `limiter` bounds the threads of all such writers."""

    model: str
    body: AnyCompletionRequest
    request: SampleRequest
    choices: list[ChoiceBuilder]
    limiter: CapacityLimiter

    def __post_init__(self) -> None:
        is_chat = isinstance(self.body, ChatCompletionRequest)
        chat_object = "chat.completion.chunk" if self.body.stream else "chat.completion"
        header = {
            "id": ("chatcmpl-" if is_chat else "cmpl-") + secrets.token_hex(16),
            "object": chat_object if is_chat else "text_completion",
            "created": int(time.time()),
            "model": self.model,
        }
        # Each choice is encoded by itself, so a document is put together from text.
        self._opening = JSON_ENCODER.encode(header).removesuffix("}") + ',"choices":['

    async def full(self, outputs: AsyncIterator[None]) -> str:
        """Wait until the request is done, and return its document."""
        async for _ in outputs:
            pass
        return self._with_usage(",".join([",".join(batch) async for batch in self._deltas()]))

    async def stream(self, outputs: AsyncIterator[None]) -> AsyncIterator[str]:
        """Yield a server-sent event for each delta of a choice, whenever `outputs` yields."""
        try:
            async for _ in outputs:
                async for batch in self._deltas():
                    yield "".join(_event(self._opening + delta + "]}") for delta in batch)
            if self.body.stream_options and self.body.stream_options.include_usage:
                yield _event(self._with_usage(""))
        except APIError as error:
            yield _event(JSON_ENCODER.encode(error.to_dict()))
        yield _event("[DONE]")

    def _with_usage(self, choices: str) -> str:
        """Make a document of encoded choices, and the count of the tokens sent so far."""
        prompt = sum(sample.prompt_length for sample in self.request.samples[:: self.body.n])
        sent = sum(choice.num_sent_tokens for choice in self.choices)
        usage = {"prompt_tokens": prompt, "completion_tokens": sent, "total_tokens": prompt + sent}
        return f'{self._opening}{choices}],"usage":{JSON_ENCODER.encode(usage)}}}'

    async def _deltas(self) -> AsyncIterator[list[str]]:
        """Yield what is new in every choice, encoded, in batches."""
        choices = iter(self.choices)
        is_last = False
        while not (is_last or self.request.cancelled):
            batch, is_last = await to_thread.run_sync(_encode_batch, choices, limiter=self.limiter)
            if batch:
                yield batch


def _encode_batch(choices: Iterator[ChoiceBuilder]) -> tuple[list[str], bool]:
    """Encode the deltas of the next few choices, and tell whether those were the last."""
    batch = []
    size = 0
    for choice in choices:
        if delta := choice.next_delta():
            batch.append(_encode_delta(delta))
            size += len(batch[-1])
            if size > _BATCH_BYTES:
                return batch, False
    return batch, True


def _encode_delta(delta: dict[str, Any]) -> str:
    """Encode a delta. A long one takes the slower way, which lets other threads have the GIL."""
    if all(len(entries) <= _LONG_CHOICE_TOKENS for entries in (delta["logprobs"] or {}).values()):
        return JSON_ENCODER.encode(delta)
    text = io.StringIO()
    text.writelines(JSON_ENCODER.iterencode(delta))
    return text.getvalue()


def _event(data: str) -> str:
    return f"data: {data}\n\n"
