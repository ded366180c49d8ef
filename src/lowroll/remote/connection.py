"""`lowroll.connect`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

from lowroll.errors import LowrollError
from lowroll.remote.base import Remote
from lowroll.remote.engine import RemoteEngine
from lowroll.remote.external import Options
from lowroll.remote.http import Http, is_url
from lowroll.remote.pool import EnginePool
from lowroll.remote.sglang import Sglang
from lowroll.remote.vllm import Vllm
from lowroll.sync import FolderSender

_Path = str | os.PathLike[str]


@overload
def connect(
    target: str | Sequence[str],
    *,
    api_key: str | None = ...,
    timeout: float = ...,
    model: _Path | None = ...,
    folder: _Path | None = ...,
    tolerance: float | None = ...,
) -> Remote: ...
@overload
def connect(target: os.PathLike[str]) -> FolderSender: ...
def connect(
    target: Any,
    *,
    api_key: str | None = None,
    timeout: float = 3600,
    model: _Path | None = None,
    folder: _Path | None = None,
    tolerance: float | None = None,
) -> Remote | FolderSender:
    """An engine elsewhere, with the same `generate` and `sync`.

    Args:
        target: the URL of a lowroll, vLLM or SGLang server; or several, in a list or between
            commas, which share the load; or, for `sync` alone, a folder that an engine watches.
        api_key: by default LOWROLL_API_KEY, if that is set.
        timeout: seconds to wait for the server's next byte, or for room in its queue.
        model: the checkpoint that vLLM or SGLang loaded, if it has another path here.
        folder: sync into vLLM or SGLang through this folder, which both sides can reach.
        tolerance: after a sync into vLLM or SGLang, how far its logprobs may lie from the policy's
            on average. By default that follows from the format and from earlier probes.
    """
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance > 0):
        raise LowrollError(f"tolerance must be a positive number, not {tolerance!r}.")
    urls = re.split(r"(?i),\s*(?=https?://)", target) if is_url(target) else target
    if not isinstance(urls, list | tuple):
        if isinstance(target, str | os.PathLike):
            return FolderSender(target)
        raise LowrollError(f"Expected a URL or a folder, not {type(target).__name__}.")
    if not (urls and all(map(is_url, urls))):
        raise LowrollError("Each server's address begins with http:// or https://.")
    key = api_key or os.environ.get("LOWROLL_API_KEY") or None
    options = Options(model, Path(folder).expanduser().absolute() if folder else None, tolerance)
    servers = [_recognized(Http(url, key, timeout), options) for url in dict.fromkeys(urls)]
    return EnginePool(servers) if len(servers) > 1 else servers[0]


def _recognized(http: Http, options: Options) -> Remote:
    match http.document("GET", "/v1/models"):
        case {"data": [{"owned_by": "lowroll"}]}:
            return RemoteEngine(http)
        case {"data": [{"owned_by": "vllm"} as card, *_]}:
            return Vllm(http, card, options)
        case {"data": [{"owned_by": "sglang"} as card, *_]}:
            return Sglang(http, card, options)
    raise LowrollError(f"{http.url} is not a lowroll server, nor vLLM or SGLang.")
