"""Building a response's choices from samples: whole, or delta by delta as they grow."""

from lowroll.server.choices.base import ChoiceBuilder
from lowroll.server.choices.chat import ChatChoiceBuilder, ParsedChatChoiceBuilder
from lowroll.server.choices.completion import CompletionChoiceBuilder
from lowroll.server.choices.tokens import GenerateChoiceBuilder, RawExpertsChoiceBuilder
