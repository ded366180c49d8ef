"""Compile, with no GPU, every kernel as the probes and real shapes launch it: `PROGRAM 90`.

Prints, for each distinct kernel, its name, the shared memory that it takes, its tensor-core
instructions, and whether it is open to a hazard of Hopper's. A second argument picks the probes.
"""

import json
import re
import sys
from pathlib import Path

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

sys.path.insert(0, str(Path(__file__).parents[1]))

import needs

from lowroll import Routing
from lowroll.formats import Scheme
from lowroll.kernels import (
    ActivationQuantizer,
    ExpertWeights,
    LayerCache,
    PagedBatch,
    probes,
    triton,
)
from lowroll.kernels.triton import runtime

ARCHITECTURE = int(sys.argv[1])
compiled = {}


class Absent:
    """All that Triton asks of a driver until it launches something."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", ARCHITECTURE, 32)


def loops_over_a_running_product(ir):
    """Whether a loop goes round while a wgmma may still be reading its operand from registers.

    The next turn would overwrite them, which PTX leaves undefined.
    """
    is_reading = False
    for line in ir.splitlines():
        if re.search(r"warp_group_dot .*isAsync = true.* : tensor<", line):
            is_reading = True
        elif re.search(r"warp_group_dot_wait .*pendings = 0", line):
            is_reading = False
        elif "scf.yield" in line and is_reading:
            return True
    return False


def launch(kernel, grid, *arguments, **options):
    result = kernel.warmup(*arguments, grid=grid, **options, enable_fp_fusion=False)
    ptx = result.asm["ptx"]
    compiled[result.hash] = {
        "kernel": kernel.__name__,
        "case": case,
        "shared": result.metadata.shared,
        "tensor_cores": sorted(
            set(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)\S*", ptx))
        ),
        "hazard": loops_over_a_running_product(result.asm["ttgir"]),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def deepseek():
    """Its real widths, on tensors that take no memory."""
    with torch.device("meta"):
        rounding, shapes = (
            ActivationQuantizer(triton.round_inputs, Scheme()),
            [(256, 2048, 7168)] * 2 + [(256, 7168, 2048)],
        )
        block = ExpertWeights(*(triton.allocate(shape, Scheme(), rounding) for shape in shapes))
        x, routing = (
            torch.empty(4096, 7168),
            Routing(top_k=8, scoring="sigmoid", num_groups=8, topk_groups=4, bias_space="score"),
        )
        logits = triton.linear(x, triton.allocate((1, 256, 7168), torch.float32))
        triton.experts(x, *triton.route(logits, routing, torch.empty(256)), block)
        triton.linear(x, triton.allocate((1, 1536, 7168), torch.bfloat16))
        pages, index = (
            torch.empty(9, *triton.page_shape(1, 576), dtype=torch.bfloat16),
            torch.zeros(2, dtype=torch.int64),
        )
        triton.attention(
            torch.empty(2, 128, 576),
            LayerCache(pages),
            PagedBatch(index, index, index, index[:, None]),
            1.0,
        )


driver.set_active(Absent())
runtime.launch, runtime.capability = launch, lambda device: ARCHITECTURE
wanted = re.compile(sys.argv[2] if len(sys.argv) > 2 else "")
for case, probe in needs.every_probe().items():
    if wanted.search(case):
        probe.run(probes.Bench(triton, torch.device("cpu")))
case = "DeepSeek-V3"
deepseek()
print(json.dumps(list(compiled.values())))
