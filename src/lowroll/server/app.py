"""The routes, put together."""

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from lowroll.server import completions, updates
from lowroll.server.guard import Guard
from lowroll.server.refusals import word_errors
from lowroll.server.service import Service
from lowroll.server.wire import json_response


def make_app(service: Service) -> FastAPI:
    app, engine, settings = FastAPI(openapi_url=None), service.engine, service.settings
    app.add_middleware(Guard, settings=settings)
    word_errors(app)
    app.include_router(completions.routes(service))
    app.include_router(updates.routes(service))

    @app.get("/health")
    async def health() -> Response:
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    def models() -> Response:
        model = {
            "id": settings.name,
            "object": "model",
            "created": service.started,
            "owned_by": "lowroll",
            "max_model_len": service.longest,
            "max_queued_seqs": settings.max_queued_seqs,
            "format": engine.plan.format,
            "weight_version": engine.version,
            "fingerprint": service.fingerprint,
        }
        return json_response({"object": "list", "data": [model]})

    return app
