"""A real server on a loopback port, in this process."""

import threading
import time
from contextlib import contextmanager

from lowroll.server import Server, Settings, bind

NAME = "tiny"


@contextmanager
def served(engine, **settings):
    """Yields the URL. Weight updates are on unless they are turned off."""
    settings = Settings(**{"name": NAME, "weight_updates": True, **settings})
    with bind("127.0.0.1", 0, settings) as listener:
        server = Server(engine, settings, listener)
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        try:
            yield server.url
        finally:
            server.drain()
            thread.join(60)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def head(path, kind, size):
    """Of a POST that a test writes to a socket itself."""
    lines = f"POST {path} HTTP/1.1", "Host: x", f"Content-Type: {kind}", f"Content-Length: {size}"
    return "\r\n".join([*lines, "", ""]).encode()
