"""What a chat template is told beside the messages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """The arguments of `apply_chat_template` that a caller may set, under vLLM's names.

    Attributes:
        tools: JSON schemas of the tools that the model may call.
        chat_template_kwargs: the template's own variables, such as `enable_thinking`.
        continue_final_message: continue a final assistant message, and begin no new one.
    """

    tools: Sequence[Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool = False
