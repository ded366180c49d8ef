"""The client for an SGLang server."""

from lowroll.remote.sglang.client import SglangClient
