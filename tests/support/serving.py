"""Real servers on loopback ports."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import psutil

from lowroll.server import Server, ServerConfig, create_server_socket

from outside import python_of

NAME = "tiny"


@contextmanager
def served(engine, **settings):
    """Serve an engine, and yield its URL. Weight updates are on unless they are turned off."""
    config = ServerConfig(**{"name": NAME, "weight_updates": True, **settings})
    with create_server_socket("127.0.0.1", 0, config) as sock:
        server = Server(engine, config, sock)
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        try:
            yield server.url
        finally:
            server.drain()
            thread.join(60)


@contextmanager
def serve_command(model):
    """Run `lowroll serve` on a free port, and yield its process and its URL."""
    arguments = [sys.executable, "-m", "lowroll", "serve", model, "--port", "0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as server:
        try:
            announcement = next(line for line in server.stderr if line.startswith("Serving"))
            yield server, announcement.split()[-1]
        finally:
            server.kill()


@contextmanager
def peer_server(environment, arguments, ready, log, variables):
    """Start a peer, and yield a function that gives its URL once the log holds `ready`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [python_of(environment), *arguments, "--port", str(port)]
    with log.open("w") as file:
        process = psutil.Popen(
            command, env=os.environ | variables, stdout=file, stderr=subprocess.STDOUT
        )

    def when_ready():
        deadline = time.monotonic() + 600
        while ready not in log.read_text():
            assert process.poll() is None, log.read_text()[-6000:]
            assert time.monotonic() < deadline
            time.sleep(0.2)
        return f"http://127.0.0.1:{port}"

    try:
        yield when_ready
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in (*process.children(recursive=True), process):
                each.kill()


def eventually(condition):
    """Wait until a condition holds, or fail after a minute."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def post_head(path, content_type, size):
    """Return the head of a POST that a test writes to a socket itself."""
    lines = [f"POST {path} HTTP/1.1", "Host: x"]
    lines += [f"Content-Type: {content_type}", f"Content-Length: {size}"]
    return "\r\n".join([*lines, "", ""]).encode()


def chunks_of(http, path, body):
    """Return a reply's one document, or those of its stream."""
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    events = response.text.split("\n\n")[:-2] if body.get("stream") else [response.text]
    return [json.loads(event.removeprefix("data: ")) for event in events]


def choices_of(http, path, body):
    """Return each choice's text and the lists in its logprobs, joined over a stream's chunks."""
    choices = {}
    for document in chunks_of(http, path, body):
        for chunk in document["choices"]:
            message = chunk.get("message") or chunk.get("delta") or {"content": chunk["text"]}
            choice = choices.setdefault(chunk["index"], {})
            for name, more in {"text": message["content"], **(chunk["logprobs"] or {})}.items():
                choice[name] = choice[name] + more if name in choice else more
    return [choices[index] for index in sorted(choices)]
