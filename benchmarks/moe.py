"""Granite's MoE blocks, router included, in lowroll and in transformers, on 2 threads.

Each contender runs 8 real blocks in turn, so that no weights stay in the cache, on the inputs that
those blocks get from real text. Every result is checked against transformers in fp32.

python benchmarks/moe.py
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import lowroll
from lowroll.engine import core_of
from lowroll.model.moe import Moe
from lowroll.policy.trainer_model import has_bf16_matmul
from lowroll.tasks import BUILT_IN_PROMPTS

from harness import FAIR_MALLOC, GRANITE, TOY, measure_apart, report, show

LAYERS = range(8, 16)
ROUNDS = {1: 15, 32: 5, 512: 3}
if TOY:
    LAYERS = range(2)
    ROUNDS = {1: 1, 32: 1}
FORMATS = ("fp8_block", "nvfp4", "bf16")
# batched_mm copies an expert's weights for each of its tokens: 26 GB at 512 tokens.
IMPLEMENTATIONS = {"eager": 512, "grouped_mm": 512, "batched_mm": 1}

Blocks = Sequence[Callable[[Tensor], Tensor]]


def load_hf_blocks() -> tuple[Blocks, list[Tensor]]:
    """Load transformers' blocks in fp32, and record 512 tokens of input for each."""
    model = AutoModelForCausalLM.from_pretrained(
        GRANITE, dtype=torch.float32, num_hidden_layers=LAYERS.stop
    )
    blocks = [model.model.layers[i].block_sparse_moe for i in LAYERS]
    inputs = []
    hooks = [b.register_forward_pre_hook(lambda _, args: inputs.append(args[0])) for b in blocks]
    ids = AutoTokenizer.from_pretrained(GRANITE)("\n".join(BUILT_IN_PROMPTS * 2))["input_ids"]
    model.model(torch.tensor([ids[:512]]))
    for hook in hooks:
        hook.remove()
    return blocks, inputs


def with_implementation(blocks: Blocks, name: str, dtype: torch.dtype) -> Blocks:
    shared = {id(p): p.to(dtype) for block in blocks for p in block.parameters()}
    copies = copy.deepcopy(blocks, {key: torch.nn.Parameter(p) for key, p in shared.items()})
    for block in copies:
        block.experts.config._experts_implementation = name
    return [lambda x, block=block: block(x.to(dtype)) for block in copies]


@torch.no_grad()
def race() -> dict[str, dict[int, float]]:
    """Measure the median milliseconds of a block, by contender and number of tokens."""
    logging.set_verbosity_error()  # it would list the layers that are left out
    hf_blocks, inputs = load_hf_blocks()
    contenders: dict[str, tuple[Blocks, int]] = {}
    for format in FORMATS:
        modules = core_of(lowroll.Engine(GRANITE, format)).model.decoder.modules()
        ours = [module for module in modules if isinstance(module, Moe)]
        contenders[f"lowroll {format}"] = [ours[i] for i in LAYERS], 512
    for name, most in IMPLEMENTATIONS.items():
        for label, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
            blocks = with_implementation(hf_blocks, name, dtype)
            # Without BF16 instructions, torch's BF16 takes many seconds at 512 tokens.
            is_fast = label == "fp32" or has_bf16_matmul(torch.device("cpu"))
            limit = most if is_fast else min(most, 32)
            contenders[f"transformers {label}, {name}"] = blocks, limit

    times: dict[str, dict[int, list[float]]] = {name: {} for name in contenders}
    for tokens, rounds in ROUNDS.items():
        for turn in range(rounds + 1):
            # Tokens from all over the text, as the sequences of a decode step would be.
            xs = [x[:, turn % (512 // tokens) :: 512 // tokens].contiguous() for x in inputs]
            for name, (blocks, most) in contenders.items():
                if tokens > most:
                    continue
                start = time.perf_counter()
                ys = [block(x) for block, x in zip(blocks, xs, strict=True)]
                if turn:
                    times[name].setdefault(tokens, []).append(time.perf_counter() - start)
                else:
                    expected = hf_blocks[0](xs[0])
                    error = (ys[0] - expected).norm() / expected.norm()
                    assert error < (0.25 if "fp4" in name else 0.1), f"{name}: {error:.1%}"
    return {
        name: {tokens: 1e3 * statistics.median(each) / len(LAYERS) for tokens, each in own.items()}
        for name, own in times.items()
    }


def main() -> None:
    if sys.argv[1:]:
        report(times=race())
        return
    times = measure_apart("race", **FAIR_MALLOC)["times"]
    columns = list(map(str, ROUNDS))
    peers = [own for name, own in times.items() if "lowroll" not in name]
    best = {n: min(own[n] for own in peers if n in own) for n in columns}
    rows = (
        [name, *(f"{own[n]:.2f} ({best[n] / own[n]:.1f}×)" if n in own else "" for n in columns)]
        for name, own in times.items()
    )
    show(["ms a block (speed to the best peer), by tokens", *columns], *rows)


if __name__ == "__main__":
    main()
