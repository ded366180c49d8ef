"""The function `lowroll.connect`, which finds out what kind of engine it is given."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

from lowroll.errors import LowrollError, check_choice
from lowroll.remote.base import RemoteEngine
from lowroll.remote.external.updater import TRANSPORTS, SyncOptions
from lowroll.remote.http import HttpClient, is_url
from lowroll.remote.lowroll_server import LowrollClient
from lowroll.remote.pool import ServerPool
from lowroll.remote.sglang import SglangClient
from lowroll.remote.vllm import VllmClient
from lowroll.sync import FolderClient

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
    transport: str | None = ...,
    checksums: bool = ...,
) -> RemoteEngine: ...
@overload
def connect(target: os.PathLike[str]) -> FolderClient: ...
def connect(
    target: Any,
    *,
    api_key: str | None = None,
    timeout: float = 3600,
    model: _Path | None = None,
    folder: _Path | None = None,
    tolerance: float | None = None,
    transport: str | None = None,
    checksums: bool = True,
) -> RemoteEngine | FolderClient:
    """Connect to an engine in another process, which has the same `generate` and `sync`.

    Args:
        target: the URL of a lowroll, vLLM or SGLang server; or several, in a list or between
            commas, which share the load; or, for `sync` alone, a folder that an engine watches.
        api_key: by default LOWROLL_API_KEY, if that is set.
        timeout: seconds to wait for the server's next byte, or for room in its queue.
        model: the checkpoint that vLLM or SGLang loaded, if it has another path here.
        folder: sync into vLLM or SGLang through this folder, which both sides can reach. vLLM
            reads adapters from it too, and needs none for them if it is on loopback.
        tolerance: after a sync into vLLM or SGLang, how far its logprobs may lie from the policy's
            on average. By default that follows from the format and from earlier syncs.
        transport: how weights travel to vLLM or SGLang: `broadcast` between GPUs, `ipc` on GPUs
            that the trainer shares, or `http`. By default it is the fastest that is safe.
        checksums: whether a sync also compares the checksums that vLLM or SGLang offers.
    """
    if transport is not None:
        check_choice("transport", transport, TRANSPORTS)
        if folder:
            raise LowrollError("An update goes through a folder or by a transport, not both.")
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance > 0):
        raise LowrollError(f"tolerance must be a positive number, not {tolerance!r}.")
    urls = re.split(r"(?i),\s*(?=https?://)", target) if is_url(target) else target
    if not isinstance(urls, list | tuple):
        if isinstance(target, str | os.PathLike):
            return FolderClient(target)
        raise LowrollError(f"Expected a URL or a folder, not {type(target).__name__}.")
    if not (urls and all(map(is_url, urls))):
        raise LowrollError("Each server's address begins with http:// or https://.")
    key = api_key or os.environ.get("LOWROLL_API_KEY") or None
    folder = Path(folder).expanduser().absolute() if folder else None
    options = SyncOptions(model, folder, tolerance, transport, checksums)
    servers = [_client_for(HttpClient(url, key, timeout), options) for url in dict.fromkeys(urls)]
    return ServerPool(servers) if len(servers) > 1 else servers[0]


def _client_for(http: HttpClient, options: SyncOptions) -> RemoteEngine:
    """Recognize a server by its model card, and return its client."""
    match http.fetch("/v1/models"):
        case {"data": [{"owned_by": "lowroll"} as card]}:
            return LowrollClient(http, card)
        case {"data": [{"owned_by": "vllm"} as card, *_]}:
            http.waits_for_server = True
            return VllmClient(http, card, options)
        case {"data": [{"owned_by": "sglang"} as card, *_]}:
            http.waits_for_server = True
            return SglangClient(http, card, options)
    raise LowrollError(f"{http.url} is not a lowroll server, nor vLLM or SGLang.")
