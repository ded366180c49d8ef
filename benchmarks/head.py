"""The KL that an INT8 LM head costs Granite, whose embedding is tied to it and is rounded too.

python benchmarks/head.py GSM8K_FOLDER

The tokens are those of the first 24 test solutions. Each KL is over the whole vocabulary, against
the engine in BF16, and all engines have an fp32 KV cache. The untied model has a copy of the
matrix for its head, so it shows the head's own share.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lowroll
from lowroll.analysis.statistics import full_kl, token_mean
from lowroll.tasks import gsm8k
from lowroll.utils.memory import format_bytes

from harness import GRANITE, TOY, show, toy_folder

PROBLEMS = 2 if TOY else 24


def main(data: Path) -> None:
    encode = AutoTokenizer.from_pretrained(GRANITE).encode
    rollouts = [
        lowroll.Rollout(
            prompt_ids=encode(f"{problem.question}\n"),
            token_ids=encode(problem.answer, add_special_tokens=False),
            logprobs=torch.Tensor(),
        )
        for problem in gsm8k.load("test", data)[:PROBLEMS]
    ]
    lengths = [len(rollout.token_ids) for rollout in rollouts]
    untied = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)
    untied.config.tie_word_embeddings = False
    untied.lm_head.weight = torch.nn.Parameter(untied.lm_head.weight.clone())
    options = {"kv_format": "fp32", "kv_cache_tokens": 4096}
    reference = lowroll.Engine(GRANITE, **options).evaluate(rollouts)

    rows = [["Format", "LM head", "Weights", f"KL on {sum(lengths):,} tokens"]]
    for format, head, model in (
        ("bf16", "INT8, untied", untied),
        ("bf16", "INT8", GRANITE),
        ("int8", "BF16", GRANITE),
        ("int8", "INT8", GRANITE),
    ):
        engine = lowroll.Engine(model, format, quantize_head=head != "BF16", **options)
        pairs = zip(engine.evaluate(rollouts), reference, strict=True)
        kl = token_mean([full_kl(ours[0], theirs[0]).sum() for ours, theirs in pairs], lengths)
        interval = f" ({kl.low:.2g} – {kl.high:.2g})" if kl.high else ""
        rows.append([format, head, format_bytes(engine.weight_bytes), f"{kl.value:.2g}{interval}"])
    show(*rows)


if __name__ == "__main__":
    main(toy_folder() if TOY else Path(sys.argv[1]))
