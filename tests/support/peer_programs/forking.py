"""Running a peer on many checkpoints, each in a fork, so that the peer is imported only once."""

import json
import os
import sys
import traceback
from pathlib import Path
from unittest.mock import MagicMock

from safetensors.torch import load_file


def finish(folder, result):
    """Write a fork's result beside its checkpoint, and end the fork from wherever it is."""
    Path(f"{folder}.json").write_text(json.dumps(result))
    os._exit(0)


def for_each(folders, work):
    """Run `work(folder)` in a fork for each folder. A failure's result is its traceback."""
    for folder in folders:
        if (pid := os.fork()) == 0:
            try:
                finish(folder, work(folder))
            except BaseException:
                finish(folder, {"error": traceback.format_exc()})
        os.waitpid(pid, 0)


def import_vllm():
    """Import vLLM for text alone: its models of images get stand-ins for what needs torchvision."""
    import vllm.v1.worker.cpu_worker  # noqa: F401
    from vllm.model_executor.models import registry
    from vllm.transformers_utils import processor
    from vllm.utils import import_utils

    registry._run_in_subprocess = lambda inspect: inspect()  # A new process would lack them.
    for model in ("qwen2_vl", "qwen3_vl", "gemma4"):
        for medium in ("image", "video"):
            sys.modules[f"transformers.models.{model}.{medium}_processing_{model}"] = MagicMock()
    # Kimi's processor of images is remote code.
    sys.modules["vllm.transformers_utils.processors.kimi_k25_vision_fused"] = MagicMock()
    import_utils.is_numba_available = lambda: False  # vLLM fails if that is imported this early.
    processor.cached_get_image_processor = MagicMock()


def allow_sparse_attention():
    """Let vLLM build a model with sparse attention, for loading alone."""
    from vllm.platforms.cpu import CpuPlatform

    choose = CpuPlatform.get_attn_backend_cls
    # A CPU has no sparse attention, and the choice of a backend changes no parameter.
    CpuPlatform.get_attn_backend_cls = staticmethod(
        lambda backend, attn_selector_config, **options: choose(
            backend, attn_selector_config._replace(use_sparse=False), **options
        )
    )


def buckets_of(folder):
    """Yield the named tensors of each bucket of the update that is stored with a checkpoint."""
    return (load_file(path).items() for path in sorted(Path(folder, "buckets").iterdir()))
