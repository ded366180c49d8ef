"""What vLLM, SGLang and transformers accept, read from their sources at stated versions."""

from lowroll.compat.deployment import checked_plan, plan
