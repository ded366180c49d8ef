"""Engines in other processes: clients for lowroll, vLLM and SGLang servers, and pools of them."""

from lowroll.remote.base import RemoteEngine
from lowroll.remote.connection import connect
from lowroll.remote.http import is_url
