"""An OpenAI-compatible HTTP server around one engine. docs/server.md lists its routes."""

from lowroll.server.listening import Server, bind
from lowroll.server.settings import Settings
