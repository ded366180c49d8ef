"""What vLLM, SGLang and transformers accept, read from their sources at stated versions."""

from lowroll.compat.checked_plan import plan

__all__ = ["plan"]
