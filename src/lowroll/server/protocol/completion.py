"""The body of a completion."""

from typing import Any, ClassVar

from pydantic import NonNegativeInt

from lowroll.server.errors import APIError
from lowroll.server.protocol.base import OpenAIRequest


class CompletionRequest(OpenAIRequest):
    """The body of POST /v1/completions."""

    prompt: str | list[Any]
    max_tokens: NonNegativeInt = 16
    logprobs: NonNegativeInt | None = None
    echo: bool = False

    top_logprobs_param: ClassVar[str] = "logprobs"
    starts_text: ClassVar[bool] = False  # A completion continues its prompt.

    @property
    def prompts(self) -> list[Any]:
        """The prompts. `prompt` is one string or list of token ids, or a list of those."""
        prompt = self.prompt
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            return prompt
        return [prompt]

    def named_prompts(self) -> dict[str, Any]:
        """Return the prompts by their names in errors."""
        for prompt in self.prompts:
            if isinstance(prompt, list) and not all(type(token) is int for token in prompt):
                raise APIError(400, "A prompt is a string or a list of token ids.", "prompt")
        numbered = enumerate(self.prompts, self.first_prompt_index)
        return {f"Prompt {index}": prompt for index, prompt in numbered}

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None

    @property
    def top_logprobs(self) -> int:
        return self.logprobs or 0

    @property
    def max_new_tokens(self) -> int:
        """The most tokens to sample. The engine samples one even for a pure echo."""
        return max(1, self.max_tokens)

    def check(self) -> None:
        """Refuse fields that contradict each other."""
        if self.max_tokens == 0 and not self.echo:
            raise APIError(400, "max_tokens may be 0 only with echo.", "max_tokens")
