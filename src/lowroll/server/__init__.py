"""An OpenAI-compatible HTTP server around one engine. docs/server.md lists its routes."""

from lowroll.server.api_server import Server, create_server_socket
from lowroll.server.config import ServerConfig
