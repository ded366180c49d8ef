"""What a server allows."""

from dataclasses import dataclass

MAX_N = 1024
MAX_MESSAGES = 2048
MAX_TOOLS = 256
MAX_VALUES, MAX_DEPTH = 2**16, 64
"""Of a body's JSON."""
MAX_ENTRIES = 2**22
"""The echoed tokens and the alternatives in all choices of a reply."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`lowroll serve --help` describes each field but these.

    Attributes:
        fingerprint: names the weights that the engine was loaded with.
        stall_seconds: how long a request's body, or an update, may bring nothing new.
    """

    name: str
    fingerprint: str = ""
    api_key: str | None = None
    weight_updates: bool = False
    max_model_len: int | None = None
    max_logprobs: int = 20
    max_queued_seqs: int = 4096
    max_body_bytes: int = 2**24
    stall_seconds: float = 300.0
