"""The server's settings, and its fixed limits on a request."""

from dataclasses import dataclass

MAX_N = 1024
MAX_MESSAGES = 2048
MAX_TOOLS = 256
MAX_ID_LENGTH = 1024
MAX_JSON_VALUES = 2**16
MAX_JSON_DEPTH = 64
MAX_RESPONSE_ENTRIES = 2**22
"""The limit on echoed or scored prompt tokens and top logprobs, over all choices of a response."""


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """The settings of a server. `lowroll serve --help` describes those that are not listed here.

    Attributes:
        name: the served model's name.
        fingerprint: names the weights that the engine was loaded with.
        reasoning: whether every chat's reasoning is split from its content.
        routed_experts: the default of a request's `return_routed_experts`.
        raw_experts: whether the token route gives those in prime-rl's form, and not in vLLM's.
        stall_seconds: how long a request's body, or an update, may bring nothing new.
    """

    name: str
    fingerprint: str = ""
    api_key: str | None = None
    weight_updates: bool = False
    reasoning: bool = False
    routed_experts: bool = False
    raw_experts: bool = False
    max_model_len: int | None = None
    max_logprobs: int = 20
    max_queued_seqs: int = 4096
    max_body_bytes: int = 2**24
    stall_seconds: float = 300.0
