"""What the clients for vLLM and SGLang share: sampling, and checked updates of their weights."""
