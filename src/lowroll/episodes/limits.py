"""The bounds on episodes, and their defaults."""

from dataclasses import dataclass
from numbers import Real

from lowroll.errors import LowrollError, check_integer

MAX_TURNS = 4096
MAX_CALLS = 128
"""The most tool calls in one turn."""
MAX_MESSAGES = 1024
"""The most messages in one answer of an environment."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The bounds on a call's episodes. `run_episodes` describes each field."""

    max_turns: int = 8
    max_length: int | None = None
    timeout: float = 60.0
    max_tool_output: int = 10_000
    max_concurrent: int = 1024

    def __post_init__(self) -> None:
        check_integer("max_turns", self.max_turns, least=1, most=MAX_TURNS)
        if self.max_length is not None:
            check_integer("max_length", self.max_length, least=2)
        is_number = isinstance(self.timeout, Real) and not isinstance(self.timeout, bool)
        if not (is_number and self.timeout > 0):
            raise LowrollError(
                f"timeout must be a number of seconds above 0, not {self.timeout!r:.40}."
            )
        check_integer("max_tool_output", self.max_tool_output, least=1)
        check_integer("max_concurrent", self.max_concurrent, least=1)
