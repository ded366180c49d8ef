"""The HTTP server: its routes, its socket, and uvicorn on it."""

import ipaddress
import os
import socket
import threading

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from lowroll.engine import Engine
from lowroll.errors import LowrollError, short_message
from lowroll.server import errors, middleware, weight_updates
from lowroll.server.async_engine import AsyncEngine
from lowroll.server.config import ServerConfig
from lowroll.server.protocol import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerateRequest,
    TokenizeRequest,
)
from lowroll.server.serving import OpenAIServing


def build_app(engine: AsyncEngine) -> FastAPI:
    """Build the application. A route that is not async runs on a worker thread."""
    config = engine.config
    serving = OpenAIServing(engine)
    router = APIRouter(route_class=middleware.bounded_json_route(config.max_queued_seqs))

    @router.post("/v1/completions")
    async def create_completion(body: CompletionRequest, raw_request: Request) -> Response:
        return await serving.generate(body, raw_request)

    @router.post("/v1/chat/completions")
    async def create_chat_completion(body: ChatCompletionRequest, raw_request: Request) -> Response:
        return await serving.generate(body, raw_request)

    @router.post("/inference/v1/generate")
    async def generate_tokens(body: GenerateRequest, raw_request: Request) -> Response:
        return await serving.generate(body, raw_request)

    @router.post("/tokenize")
    def tokenize(body: TokenizeRequest) -> Response:
        return errors.json_response(serving.tokenize(body))

    @router.post("/detokenize")
    def detokenize(body: DetokenizeRequest) -> Response:
        return errors.json_response(serving.detokenize(body))

    @router.get("/v1/models")
    def list_models() -> Response:
        return errors.json_response({"object": "list", "data": [engine.model_card()]})

    @router.get("/health")
    async def health() -> Response:
        return Response()

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app = FastAPI(openapi_url=None, exception_handlers=errors.EXCEPTION_HANDLERS)
    app.include_router(router)
    app.include_router(weight_updates.build_router(engine))
    # The middleware that is added last runs first.
    app.add_middleware(middleware.BodyLimitMiddleware, config=config)
    if config.api_key is not None:
        app.add_middleware(middleware.AuthenticationMiddleware, api_key=config.api_key)
    return app


def create_server_socket(host: str, port: int, config: ServerConfig) -> socket.socket:
    """Bind the address before the model is loaded. Connections are refused until it is served."""
    try:
        family, kind, proto, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        is_loopback = ipaddress.ip_address(address[0]).is_loopback
        if config.weight_updates and not config.api_key and not is_loopback:
            raise LowrollError(
                f"On {host}, anyone who can connect could replace the weights. Give --api-key."
            )
        sock = socket.socket(family, kind, proto)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name != "nt")
        sock.bind(address)
    except (OSError, UnicodeError) as error:
        cause = short_message(error)
        raise LowrollError(f"Cannot listen on {host}, port {port}: {cause}") from error
    return sock


class _Uvicorn(uvicorn.Server):
    """uvicorn's server, which tells the engine when it begins to wait for the last requests."""

    def __init__(self, options: uvicorn.Config, engine: AsyncEngine) -> None:
        super().__init__(options)
        self._engine = engine

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._engine.drain()
        await super().shutdown(sockets)


class Server:
    """An HTTP server around an engine. It listens from the start, and answers once it is run."""

    def __init__(self, engine: Engine, config: ServerConfig, sock: socket.socket) -> None:
        self._engine = AsyncEngine(engine, config)
        self._socket = sock
        app = build_app(self._engine)
        # Keep-alive is long, as a connection that closes just as it is reused fails that request.
        options = uvicorn.Config(app, log_level="warning", timeout_keep_alive=120, ws="none")
        self._uvicorn = _Uvicorn(options, self._engine)
        host, port, *_ = sock.getsockname()
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        sock.listen(options.backlog)

    def drain(self) -> None:
        """Take no new connection, and end `run` when the open requests have ended."""
        self._uvicorn.should_exit = True

    def run(self) -> None:
        """Serve until drained: the engine on the calling thread, and HTTP on a new one.

        The engine stays on the thread that loaded it, because each thread that runs kernels has an
        OpenMP team, and with two teams neither spin-waits.
        """
        threading.Thread(target=self._serve_http, name="lowroll-http", daemon=True).start()
        self._engine.run_busy_loop()

    def _serve_http(self) -> None:
        try:
            self._uvicorn.run([self._socket])
        finally:
            self._engine.shutdown()
