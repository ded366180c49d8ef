"""JSON as it is sent: in ASCII, so that half a character in a message can do no harm."""

import json
from collections.abc import Mapping

from fastapi.responses import Response


def encoded(document: object) -> str:
    return json.dumps(document, separators=(",", ":"), allow_nan=False)


def json_response(
    document: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encoded(document), status, headers, "application/json")


def event(document: object) -> str:
    return f"data: {encoded(document)}\n\n"
