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
from lowroll.server.protocol import AnyCompletionRequest, ChatCompletionRequest, GenerateRequest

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
        header = _identity(self.body) | {"created": int(time.time()), "model": self.model}
        # Each choice is encoded by itself, so a document is put together from text.
        self._opening = JSON_ENCODER.encode(header).removesuffix("}") + ',"choices":['

    async def full(self, outputs: AsyncIterator[None]) -> str:
        """Wait until the request is done, and return its document."""
        async for _ in outputs:
            pass
        choices = ",".join([",".join(batch) async for batch in self._deltas()])
        return self._document(choices, self._usage() + await self._prompt_fields())

    async def stream(self, outputs: AsyncIterator[None]) -> AsyncIterator[str]:
        """Yield a server-sent event for each delta of a choice, whenever `outputs` yields."""
        try:
            once = await self._prompt_fields()
            async for _ in outputs:
                async for batch in self._deltas():
                    documents = [self._document(batch[0], once), *map(self._document, batch[1:])]
                    yield "".join(map(_event, documents))
                    once = ""
            if self.body.stream_options and self.body.stream_options.include_usage:
                yield _event(self._document("", self._usage()))
        except APIError as error:
            yield _event(JSON_ENCODER.encode(error.to_dict()))
        yield _event("[DONE]")

    def _document(self, choices: str, fields: str = "") -> str:
        """Make a document of encoded choices, and of further fields that each follow a comma."""
        return f"{self._opening}{choices}]{fields}}}"

    async def _prompt_fields(self) -> str:
        """Encode the fields that describe the prompt once for all choices."""

        def encode() -> str:
            fields = self.choices[0].response_fields()
            return "," + _encode_slowly(fields)[1:-1] if fields else ""

        return await to_thread.run_sync(encode, limiter=self.limiter)

    def _usage(self) -> str:
        """Encode the count of the tokens sent so far."""
        firsts = self.request.samples[:: self.body.sampling_params.n]
        prompt = sum(sample.prompt_length for sample in firsts)
        sent = sum(choice.num_sent_tokens for choice in self.choices)
        usage = {"prompt_tokens": prompt, "completion_tokens": sent, "total_tokens": prompt + sent}
        return f',"usage":{JSON_ENCODER.encode(usage)}'

    async def _deltas(self) -> AsyncIterator[list[str]]:
        """Yield what is new in every choice, encoded, in batches."""
        choices = iter(self.choices)
        is_last = False
        while not (is_last or self.request.cancelled):
            batch, is_last = await to_thread.run_sync(_encode_batch, choices, limiter=self.limiter)
            if batch:
                yield batch


def _identity(body: AnyCompletionRequest) -> dict[str, str]:
    """Return the fields that name a response and its kind."""
    name = body.request_id or secrets.token_hex(16)
    if isinstance(body, GenerateRequest):
        return {"request_id": f"generate-tokens-{name}", "output_mode": body.output_mode}
    if isinstance(body, ChatCompletionRequest):
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        return {"id": f"chatcmpl-{name}", "object": kind}
    return {"id": f"cmpl-{name}", "object": "text_completion"}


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
    lists = *(delta["logprobs"] or {}).values(), delta.get("prompt_logprobs", ())
    is_long = any(len(entries) > _LONG_CHOICE_TOKENS for entries in lists)
    return _encode_slowly(delta) if is_long else JSON_ENCODER.encode(delta)


def _encode_slowly(document: dict[str, Any]) -> str:
    """Encode a long document piece by piece, which lets other threads have the GIL."""
    text = io.StringIO()
    text.writelines(JSON_ENCODER.iterencode(document))
    return text.getvalue()


def _event(data: str) -> str:
    return f"data: {data}\n\n"
