"""Compile, with no GPU, every kernel as the cases and real shapes launch it: `PROGRAM 90`.

Prints, for each distinct kernel, its name, the shared memory that it takes, its tensor-core
instructions, and whether it is open to a hazard of Hopper's. A second argument picks the cases.
"""

import json
import re
import sys

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from lowroll import Routing
from lowroll.formats import Scheme
from lowroll.kernels import (
    ActivationQuantizer,
    ExpertWeights,
    LayerCache,
    PagedBatch,
    cases,
    triton,
)
from lowroll.kernels.triton import runtime

from triton_cases import every_case

ARCHITECTURE = int(sys.argv[1])
compiled = {}


class NoDevice:
    """A driver with all that Triton asks of one until it launches something."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", ARCHITECTURE, 32)


def loops_over_a_running_wgmma(ir):
    """Say whether a loop goes round while a wgmma may still be reading its operand from registers.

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
        "case": case_name,
        "shared": result.metadata.shared,
        "tensor_cores": sorted(
            set(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)\S*", ptx))
        ),
        "hazard": loops_over_a_running_wgmma(result.asm["ttgir"]),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def launch_deepseek():
    """Launch DeepSeek-V3's kernels at its real widths, on tensors that take no memory."""
    routing = Routing(top_k=8, scoring="sigmoid", num_groups=8, topk_groups=4, bias_space="score")
    quantizer = ActivationQuantizer(triton.round_inputs, Scheme())
    shapes = [(256, 2048, 7168)] * 2 + [(256, 7168, 2048)]
    with torch.device("meta"):
        block = ExpertWeights(*(triton.allocate(shape, Scheme(), quantizer) for shape in shapes))
        x = torch.empty(4096, 7168)
        logits = triton.linear(x, triton.allocate((1, 256, 7168), torch.float32))
        triton.experts(x, *triton.route(logits, routing, torch.empty(256)), block)
        triton.linear(x, triton.allocate((1, 1536, 7168), torch.bfloat16))
        pages = torch.empty(9, *triton.page_shape(1, 576), dtype=torch.bfloat16)
        index = torch.zeros(2, dtype=torch.int64)
        batch = PagedBatch(index, index, index, index[:, None])
        triton.attention(torch.empty(2, 128, 576), LayerCache(pages), batch, 1.0)


driver.set_active(NoDevice())
runtime.launch = launch
runtime.capability = lambda device: ARCHITECTURE
wanted = re.compile(sys.argv[2] if len(sys.argv) > 2 else "")
for case_name, case in every_case().items():
    if wanted.search(case_name):
        case.run(cases.CaseContext(triton, torch.device("cpu")))
case_name = "DeepSeek-V3"
launch_deepseek()
print(json.dumps(list(compiled.values())))
