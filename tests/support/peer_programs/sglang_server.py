"""Run SGLang's own server on a CPU, with its PyTorch fallbacks and its launcher's options.

It imports packages that exist only for CUDA builds of torch, and that text on a CPU never calls.
SGLang alone is given stand-ins for them, and for the compiled hash that seeded sampling uses.
"""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import torch
import transformers.processing_utils  # noqa: F401 (it must first see that torchvision is absent)


class MissingKernel(MagicMock):
    """A stand-in for a CUDA kernel, which may be imported but fails if it is called."""

    def __call__(self, *arguments, **options):
        raise NotImplementedError(f"SGLang called {self!r}")


class StandIns(MetaPathFinder, Loader):
    """An import hook that gives SGLang, and no other package, mocks of what is absent."""

    def find_spec(self, name, path, target=None):
        frame = sys._getframe(1)
        while "importlib" in frame.f_code.co_filename:
            frame = frame.f_back
        is_absent = name.partition(".")[0] in ("sgl_kernel", "soundfile", "torchvision")
        if is_absent and "/sglang/" in frame.f_code.co_filename:
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        kind = MissingKernel if spec.name.startswith("sgl_kernel") else MagicMock
        return kind(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def noise(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    pairs = zip(seeds.tolist(), positions.tolist(), strict=True)
    sources = (torch.Generator().manual_seed(hash(pair) % 2**63) for pair in pairs)
    return torch.stack([torch.randint(2**32, columns.shape, generator=g) for g in sources])


sys.meta_path.append(StandIns())
sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = MagicMock()

if __name__ == "__main__":
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    run_server(prepare_server_args(sys.argv[1:]))
