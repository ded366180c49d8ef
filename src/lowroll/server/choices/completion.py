"""The choices of /v1/completions."""

from typing import Any

from lowroll.server.choices.base import ChoiceBuilder, Logprob
from lowroll.server.detokenizer import TextDelta


class CompletionChoiceBuilder(ChoiceBuilder):
    """A choice whose logprobs are parallel lists. It describes its own prompt, one of several."""

    def response_fields(self) -> dict[str, Any]:
        return {}

    def _format(self, delta: TextDelta) -> dict[str, Any]:
        return {"text": delta.text} | self._prompt_logprobs()

    def _format_logprobs(self, delta: TextDelta) -> dict[str, Any]:
        tokens = list(self._token_logprobs(delta))
        return {
            "tokens": [token.text for token, _ in tokens],
            "token_logprobs": [token.logprob for token, _ in tokens],
            "top_logprobs": [_top_by_text(token, top) for token, top in tokens],
            "text_offset": delta.offsets,
        }


def _top_by_text(chosen: Logprob, top: list[Logprob]) -> dict[str, float | None] | None:
    """Map the texts of the top tokens, and of the chosen one, to their logprobs."""
    if chosen.logprob is None:
        return None
    by_text: dict[str, float | None] = {}
    for token in (*top, chosen):  # Parts of characters look alike, and the likeliest wins.
        by_text.setdefault(token.text, token.logprob)
    return by_text
