"""Conversations in tokens: reading the assistant's turns, and bridging from one to the next."""

from lowroll.conversation.chat_template import ChatTemplate
from lowroll.conversation.control_tokens import ControlTokens
from lowroll.conversation.history import Conversation
from lowroll.conversation.response_format import ResponseFormat
from lowroll.conversation.stream import Delta, Response, ResponseStream
