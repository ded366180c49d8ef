"""How a tokenizer's assistant turns are read."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from lowroll.conversation.chat_template import ANSWER, PROBE_FUNCTION, ChatTemplate, Message
from lowroll.conversation.control_tokens import any_of
from lowroll.conversation.stream import Response, ResponseStream, TurnGrammar
from lowroll.conversation.syntaxes import CALL_SYNTAXES, CallSyntax, build_template
from lowroll.errors import LowrollError

_CONTEXT_TOKENS = 8  # enough for a turn's first token to decode as it does after the prompt


class ResponseFormat:
    """Splits an assistant's turns into reasoning, content and tool calls.

    The response template is the one given, or else the tokenizer's own, or else one that is put
    together from the syntax that the chat template is found to write.

    Attributes:
        template: the tokenizer's chat template.
        syntax: the name in `CALL_SYNTAXES` of the way in which that template writes calls.
        end_tokens: the spelling of each token with which a model ends its turn, by its id.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, response_template: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer)
        self.syntax = next((name for name, s in CALL_SYNTAXES.items() if self._is_used(s)), None)
        self._calls = CALL_SYNTAXES[self.syntax] if self.syntax else None
        self.end_tokens = self._end_tokens(self._calls)
        if response_template is None:
            response_template = getattr(tokenizer, "response_template", None)
        if response_template is None:
            self._grammar = self._grammar_of(self._calls)
        else:
            self._grammar = TurnGrammar(response_template)
            self.end_tokens |= self._by_id(self._grammar.whole.fields["content"].close_literals)

    @property
    def supports_tools(self) -> bool:
        """Whether the chat template shows tools to the model, and its calls can be parsed."""
        return bool(self.template.tools_prompt and self._grammar.calls)

    @property
    def has_reasoning(self) -> bool:
        """Whether reasoning is told apart from content."""
        return self._grammar.has_reasoning

    def require_tools(self) -> None:
        """Refuse a model that cannot be given tools."""
        if not self.template.tools_prompt:
            raise LowrollError(
                "This model's chat template does not show tools, so the model would never learn "
                "of them. Use a model that was trained with tools, or give its tokenizer a "
                "chat_template that shows them."
            )
        if not self._grammar.calls:
            raise LowrollError(
                "This model's way of writing tool calls is not recognized. Describe it in its "
                "tokenizer's response_template, with a field named tool_calls."
            )

    def parse(
        self,
        prompt_ids: Sequence[int],
        token_ids: Sequence[int],
        tools: Sequence[Any] | None = None,
        *,
        echo: bool = False,
    ) -> Response:
        """Read a sampled turn. `ResponseStream` describes `tools` and `echo`."""
        is_ended = len(token_ids) > 0 and token_ids[-1] in self.end_tokens
        context = prompt_ids[-_CONTEXT_TOKENS:]
        text = self._decode([*context, *token_ids[: len(token_ids) - is_ended]])
        stream = self.stream(prompt_ids, tools, echo=echo)
        stream.feed(text[len(self._decode(context)) :])
        return stream.finish(is_cut=not is_ended)[1]

    def stream(
        self, prompt_ids: Sequence[int], tools: Sequence[Any] | None = None, *, echo: bool = False
    ) -> ResponseStream:
        """Begin to read the turn that follows a prompt."""
        ends = (i for i in reversed(range(len(prompt_ids))) if prompt_ids[i] in self.end_tokens)
        prompt = self._decode(prompt_ids[next(ends, 0) :])
        return ResponseStream(self._grammar, prompt, tools, echo)

    def adapt(self, message: Message) -> dict[str, Any]:
        """Bring a message from the usual form, as `parse` gives it, to the chat template's own.

        Templates differ in the role of results, the key of reasoning and the type of arguments.
        For one that writes no calls, they are written into the content.
        """
        adapted = dict(message)
        calls = message.get("tool_calls")
        if message.get("role") == "tool":
            adapted["role"] = self.template.result_role
        # gpt-oss's template takes the content before a call for reasoning, and refuses both.
        if message.get("reasoning_content") and not (calls and message.get("content")):
            adapted[self.template.reasoning_key] = message["reasoning_content"]
        if calls:
            adapted = self.template.with_calls(adapted, calls)
        syntax = self._calls
        if calls and syntax and syntax.write and not self.template.written_call:
            content = adapted["content"]
            if isinstance(content, str) and not re.search(syntax.field["open_pattern"], content):
                adapted["content"] = content + syntax.write([call["function"] for call in calls])
        return adapted

    def _is_used(self, syntax: CallSyntax) -> bool:
        """Tell whether a syntax reads the template's own call or, lacking one, is asked for."""
        if not (text := self.template.written_call):
            return syntax.cue is not None and syntax.cue in self.template.tools_prompt
        before, _, after = text.partition(ANSWER)
        for end in self._end_tokens(syntax).values():
            after = after.partition(end)[0]
        try:
            grammar = self._grammar_of(syntax)
        except LowrollError:
            return False
        stream = ResponseStream(grammar, prompt="", tools=[])
        stream.feed(grammar.whole.start_anchor_re.split(before)[-1] + ANSWER + after)
        calls = stream.finish()[1].message.get("tool_calls", ())
        return [call["function"] for call in calls] == [PROBE_FUNCTION]

    def _grammar_of(self, syntax: CallSyntax | None) -> TurnGrammar:
        anchors = filter(None, [self.template.turn_opening, *(syntax.anchors if syntax else ())])
        return TurnGrammar(build_template(any_of(anchors), self.template.reasoning_tags, syntax))

    def _end_tokens(self, syntax: CallSyntax | None) -> dict[int, str]:
        # Some models also stop at their padding token, which the chat template never writes.
        usual = [self.tokenizer.eos_token, self.tokenizer.pad_token]
        closing = self.template.final_closing or self.template.inner_closing
        return self._by_id([*usual, closing, *(syntax.end_tokens if syntax else ())])

    def _by_id(self, spellings: Sequence[Any] | None) -> dict[int, str]:
        """Look up those of the spellings that are control tokens."""
        ids = self.template.control_tokens.ids
        return {ids[spelling]: spelling for spelling in spellings or () if spelling in ids}

    def _decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)
