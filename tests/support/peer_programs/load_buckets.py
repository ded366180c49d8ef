"""Build a server's own model for each checkpoint, and give its loader the buckets of an update.

python load_buckets.py vllm|sglang FOLDER... takes the buckets from each folder's `buckets`. It
writes the parameters that stayed unwritten, and the sum of the magnitudes of all the others. Each
run ends before the first kernel, as those of sparse attention and of FP8 need other hardware.
"""

import re
import sys

import forking
import torch

_NOT_COUNTED = re.compile(
    r"\.[kvq]_scale$|\.prob_scale$|vision|visual|mm_projector|g_idx|weight_shape"
)


def magnitudes(parameter):
    """Give NaN for each element that is as it was filled."""
    values = parameter.double()
    return (
        values if parameter.is_floating_point() else values.where(values != -1, torch.nan)
    ).abs()


def load_and_finish(model, folder):
    named = model.named_parameters()
    parameters = {name: each for name, each in named if not _NOT_COUNTED.search(name)}
    for parameter in parameters.values():
        parameter.data.fill_(torch.nan if parameter.is_floating_point() else -1)
    model._prewarm_mhc_kernels = lambda: None  # SGLang's DeepSeek-V4 would compile for a GPU.
    for bucket in forking.buckets_of(folder):
        model.load_weights(bucket)
    sums = {name: magnitudes(each).sum() for name, each in parameters.items()}
    unwritten = [name for name, total in sums.items() if total.isnan()]
    total = sum(total.item() for total in sums.values() if not total.isnan())
    forking.finish(
        folder,
        {"unwritten": unwritten, "total": total},
    )


def in_vllm(folder):
    from vllm import LLM
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    forking.allow_sparse_attention()
    DefaultModelLoader.load_weights = lambda self, model, config: load_and_finish(model, folder)
    # The plugin's method has the parameters of vLLM's own for FP8, but refuses a limit.
    options = {"quantization": "lowroll", "hf_overrides": {"swiglu_limit": 0.0}}
    LLM(folder, enforce_eager=True, language_model_only=True, **options)


def in_sglang(folder):
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.model_loader.loader import DefaultModelLoader
    from sglang.srt.server_args import PortArgs, prepare_server_args

    torch.cuda.get_device_capability = lambda device=None: (9, 0)  # Sparse attention asks for it.
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(
        *arguments[:8]
    )  # It knows only YaRN.
    DefaultModelLoader.load_weights_and_postprocess = staticmethod(
        lambda model, weights, device: load_and_finish(model, folder)
    )
    words = ["--model-path", folder, "--device", "cpu", "--host", "127.0.0.1"]
    words += ["--disable-radix-cache"]
    arguments = prepare_server_args(words)
    arguments.resolve_once()
    model_batch._load_rank_model(arguments, PortArgs.init_new(arguments), 0, 0, False)


if sys.argv[1] == "vllm":
    forking.import_vllm()
    forking.for_each(sys.argv[2:], in_vllm)
else:
    import sglang_server  # noqa: F401 (for its stand-ins)
    from sglang.benchmark import model_batch
    from sglang.srt.models.registry import ModelRegistry  # noqa: F401 (once, and not in each fork)

    forking.for_each(sys.argv[2:], in_sglang)
