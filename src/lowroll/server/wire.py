"""JSON as it is sent: in ASCII, so that half a character in a message can do no harm."""

import io
import json
from collections.abc import Mapping

from fastapi.responses import Response

_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def encoded(document: object) -> str:
    return _ENCODER.encode(document)


def encoded_in_steps(document: object) -> str:
    """Encode more slowly, but let other threads run meanwhile, which `encoded` does not."""
    file = io.StringIO()
    file.writelines(_ENCODER.iterencode(document))
    return file.getvalue()


def json_response(
    document: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encoded(document), status, headers, "application/json")


def event(data: str) -> str:
    return f"data: {data}\n\n"
