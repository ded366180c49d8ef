"""The bodies of requests. Whatever is not listed is refused, and null means the default."""

from lowroll.server.protocol.chat import ChatCompletionRequest
from lowroll.server.protocol.completion import CompletionRequest
from lowroll.server.protocol.tokens import DetokenizeRequest, GenerateRequest, TokenizeRequest

AnyCompletionRequest = CompletionRequest | ChatCompletionRequest | GenerateRequest
"""A body that asks for samples. All have the same properties, so that one handler serves them."""
