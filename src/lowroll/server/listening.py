"""The socket, and uvicorn on it."""

import ipaddress
import os
import socket

import uvicorn
from fastapi import FastAPI

from lowroll.errors import LowrollError, gist
from lowroll.server.settings import Settings


def bind(host: str, port: int, settings: Settings) -> socket.socket:
    """Take the address before the model is loaded. Connections are refused until it is served."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        is_local = ipaddress.ip_address(address[0]).is_loopback
        if settings.weight_updates and not settings.api_key and not is_local:
            raise LowrollError(
                f"On {host}, anyone who can connect could replace the weights. Give --api-key."
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name != "nt")
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise LowrollError(f"Cannot listen on {host}, port {port}: {gist(error)}") from error
    return listener


class Server(uvicorn.Server):
    """On SIGTERM it takes no new connection, and ends when the open requests have."""

    def __init__(self, app: FastAPI, listener: socket.socket) -> None:
        # A connection that closes just as a client uses it again would fail that request.
        super().__init__(
            uvicorn.Config(app, log_level="warning", timeout_keep_alive=120, ws="none")
        )
        host, port, *_ = listener.getsockname()
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        self._listener = listener
        listener.listen(self.config.backlog)

    def serve_until_stopped(self) -> None:
        self.run([self._listener])
