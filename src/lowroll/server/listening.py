"""The socket, and uvicorn on it."""

import ipaddress
import os
import socket
import threading

import uvicorn

from lowroll.engine import Engine
from lowroll.errors import LowrollError, short_message
from lowroll.server.app import make_app
from lowroll.server.service import Service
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
        raise LowrollError(
            f"Cannot listen on {host}, port {port}: {short_message(error)}"
        ) from error
    return listener


class Server:
    """Listens from the start, and answers once it is run."""

    def __init__(self, engine: Engine, settings: Settings, listener: socket.socket) -> None:
        self._service, self._listener = Service(engine, settings), listener
        # A connection that closes just as a client uses it again would fail that request.
        config = uvicorn.Config(
            make_app(self._service), log_level="warning", timeout_keep_alive=120, ws="none"
        )
        self._http = uvicorn.Server(config)
        host, port, *_ = listener.getsockname()
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        listener.listen(config.backlog)

    def drain(self) -> None:
        """Take no new connection, and end `run` when the open requests have ended."""
        self._http.should_exit = True

    def run(self) -> None:
        """The engine gets the calling thread, which loaded it, and HTTP a new one.

        Each thread that runs kernels has an OpenMP team, and with two teams neither waits actively.
        """

        def answer() -> None:
            try:
                self._http.run([self._listener])
            finally:
                self._service.stop()

        threading.Thread(target=answer, name="lowroll-http", daemon=True).start()
        self._service.drive()
