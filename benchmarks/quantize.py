"""Quantizing a 4096×4096 BF16 matrix, in lowroll and in its peers, on 2 threads.

The contenders take turns in one process, and each one's result is checked against the input.

python benchmarks/quantize.py
"""

import runpy
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import lowroll
from lowroll.formats import E2M1

from harness import FAIR_MALLOC, TOY, measure_apart, peers, report, show

PEERS = ("verl==0.9.1", "torchao==0.18.0", *peers.READERS)
SIDE, ROUNDS = (128, 2) if TOY else (4096, 15)

Contender = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
"""How it quantizes, and how its result is decoded."""


def lowroll_in(format: str) -> Contender:
    return lambda x: lowroll.quantize(x, format), lambda q: q.dequantize()


def with_peers() -> Path:
    """Install the peers and put them on the path. Returns their folder."""
    sys.path.append(str(folder := peers.install_peers(*PEERS)))
    return folder


def block_fp8(folder: Path) -> dict[str, Contender]:
    from compressed_tensors.quantization import preset_name_to_scheme, quantize
    from compressed_tensors.quantization.utils import calculate_qparams
    from torchao.quantization import Float8Tensor, PerBlock

    # Importing verl itself would need Ray.
    verl = runpy.run_path(str(folder / "verl/utils/kernel/fp8_kernel.py"))["scaled_fp8_blockwise"]
    preset = preset_name_to_scheme("FP8_BLOCK", ["Linear"]).weights

    def blocks(x: Tensor) -> Tensor:
        return x.view(len(x) // 128, 128, -1, 128)

    def plain(x: Tensor) -> tuple[Tensor, Tensor]:
        wide = blocks(x).float()
        scale = wide.abs().amax((1, 3), keepdim=True) / 448
        return (wide / scale).to(torch.float8_e4m3fn).view(x.shape), scale

    def compressed(x: Tensor) -> tuple[Tensor, Tensor]:
        scale, zero = calculate_qparams(blocks(x).amin((1, 3)), blocks(x).amax((1, 3)), preset)
        return quantize(x, scale, zero, preset, dtype=torch.float8_e4m3fn), scale

    def decode(result: tuple[Tensor, Tensor]) -> Tensor:
        codes, scale = result
        return (blocks(codes.float()) * scale.view(SIDE // 128, 1, -1, 1)).view(codes.shape)

    return {
        "lowroll": lowroll_in("fp8_block"),
        "torch.compile": (torch.compile(plain, dynamic=False), decode),
        "verl": (lambda x: verl(x, [128, 128]), decode),
        "torchao": (
            lambda x: Float8Tensor.from_hp(x, granularity=PerBlock([128, 128])),
            lambda q: q.dequantize(),
        ),
        "compressed-tensors": (compressed, decode),
    }


def nvfp4() -> dict[str, Contender]:
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
    from compressed_tensors.quantization import preset_name_to_scheme, quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    preset = preset_name_to_scheme("NVFP4A16", ["Linear"]).weights

    def torchao(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        overall = x.abs().max().float() / 2688
        result = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=overall)
        return result.qdata, result.scale, overall

    def modelopt(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        result, scale, overall = NVFP4QTensor.quantize(x, 16)
        return result._quantized_data, scale, overall

    def compressed(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        low, high = x.view(SIDE, -1, 16).aminmax(dim=-1)
        overall = generate_gparam(low.min(), high.max())
        scale, zero = calculate_qparams(low, high, preset, global_scale=overall)
        codes = pack_fp4_to_uint8(quantize(x, scale, zero, preset, global_scale=overall))
        return codes, scale.to(torch.float8_e4m3fn), 1 / overall

    def decode(result: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        codes, scale, overall = result
        values = E2M1.decode(codes.view(torch.uint8)).view(SIDE, -1, 16)
        return (values * scale.float().view(SIDE, -1, 1) * overall).view(SIDE, SIDE)

    return {
        "lowroll": lowroll_in("nvfp4"),
        "torchao": (torchao, decode),
        "ModelOpt": (modelopt, decode),
        "compressed-tensors": (compressed, decode),
    }


def race(contenders: dict[str, Contender], largest_error: float) -> dict[str, float]:
    """Each contender's median speed, in GB/s of input."""
    # Taking turns among several inputs keeps each of them out of the cache.
    inputs = [torch.randn(SIDE, SIDE).bfloat16() for _ in range(ROUNDS)]
    for name, (run, decode) in contenders.items():
        x = inputs[-1].float()
        error = (decode(run(inputs[-1].clone())).float() - x).norm() / x.norm()
        assert error < largest_error, f"{name} is off by {error:.1%}"
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(ROUNDS):
        for offset, (name, (run, _)) in enumerate(contenders.items()):
            x = inputs[(turn + 3 * offset) % ROUNDS]
            start = time.perf_counter()
            run(x)
            seconds[name].append(time.perf_counter() - start)
    return {name: 2e-9 * SIDE**2 / statistics.median(times) for name, times in seconds.items()}


def main() -> None:
    if sys.argv[1:]:
        is_fp8 = sys.argv[1] == "fp8_block"
        if TOY:
            contenders = dict.fromkeys(("lowroll", "in place of a peer"), lowroll_in(sys.argv[1]))
        else:
            folder = with_peers()
            contenders = block_fp8(folder) if is_fp8 else nvfp4()
        report(speeds=race(contenders, 0.03 if is_fp8 else 0.1))
        return
    for format in ("fp8_block", "nvfp4"):
        speeds = measure_apart(format, **FAIR_MALLOC)["speeds"]
        best = max(speed for name, speed in speeds.items() if name != "lowroll")
        rows = ([name, f"{speed:.2f}", f"{speed / best:.2f}×"] for name, speed in speeds.items())
        show([format, "GB/s", "to the best peer"], *rows)


if __name__ == "__main__":
    main()
