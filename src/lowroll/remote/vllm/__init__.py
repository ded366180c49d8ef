"""The client for a vLLM server. All but sampling needs the server's VLLM_SERVER_DEV_MODE=1."""

from lowroll.remote.vllm.client import VllmClient
