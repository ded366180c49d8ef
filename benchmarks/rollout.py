"""The rollout workload, in lowroll and in transformers.

Granite answers the first 4 GSM8K test questions 8 times each, at temperature 1, with exactly 64
tokens and their logprobs, on 2 threads. Prefill is timed; loading and compiling are not.

python benchmarks/rollout.py GSM8K/test.jsonl
"""

import argparse
import json
import time
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lowroll

from harness import FAIR_MALLOC, GRANITE, measure_apart, report, show

PROMPTS, SAMPLES, TOKENS = 4, 8, 64
FORMATS = ("fp8_block", "bf16")
EXPERTS_IMPLEMENTATIONS = ("eager", "grouped_mm")


def prompt_ids(gsm8k: Path) -> list[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    with gsm8k.open(encoding="utf-8") as file:
        questions = [json.loads(line)["question"] for line in islice(file, PROMPTS)]
    chats = [[{"role": "user", "content": question}] for question in questions]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    today = time.strftime("%B %d, %Y")  # which the template inserts
    return tokenizer([text.replace(today, "December 25, 2026") for text in texts])["input_ids"]


def time_lowroll(format: str, prompts: list[list[int]]) -> float:
    engine = lowroll.Engine(GRANITE, format)
    engine.generate([[0]], max_tokens=2)
    start = time.perf_counter()
    rollouts = engine.generate(prompts, n=SAMPLES, max_tokens=TOKENS, ignore_eos=True)
    seconds = time.perf_counter() - start
    assert sum(len(rollout.logprobs) for rollout in rollouts) == PROMPTS * SAMPLES * TOKENS
    return seconds


def time_transformers(experts: str, prompts: list[list[int]]) -> float:
    model = AutoModelForCausalLM.from_pretrained(
        GRANITE, dtype=torch.float32, experts_implementation=experts
    )
    tokenizer = AutoTokenizer.from_pretrained(GRANITE, padding_side="left")
    batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
    model.generate(torch.tensor([[1]]), max_new_tokens=2)
    start = time.perf_counter()
    output = model.generate(
        **batch,
        do_sample=True,
        top_k=0,
        num_return_sequences=SAMPLES,
        max_new_tokens=TOKENS,
        min_new_tokens=TOKENS,
        output_scores=True,
        return_dict_in_generate=True,
    )
    logprobs = [
        scores.log_softmax(-1).gather(1, tokens[:, None])
        for scores, tokens in zip(output.scores, output.sequences.T[-TOKENS:], strict=True)
    ]
    seconds = time.perf_counter() - start
    assert sum(map(len, logprobs)) == PROMPTS * SAMPLES * TOKENS
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--only", choices=FORMATS + EXPERTS_IMPLEMENTATIONS)
    arguments = parser.parse_args()
    prompts = prompt_ids(arguments.gsm8k)
    if arguments.only:
        timer = time_lowroll if arguments.only in FORMATS else time_transformers
        report(speed=PROMPTS * SAMPLES * TOKENS / timer(arguments.only, prompts))
        return

    ours = {f"lowroll {f}": measure_apart(arguments.gsm8k, "--only", f) for f in FORMATS}
    peers = {
        f"transformers fp32, {e}": measure_apart(arguments.gsm8k, "--only", e, **FAIR_MALLOC)
        for e in EXPERTS_IMPLEMENTATIONS
    }
    best = max(result["speed"] for result in peers.values())
    show(
        [f"{sum(map(len, prompts))} prompt tokens", "tokens/s", "to the best peer", "peak GiB"],
        *(
            [name, f"{r['speed']:.1f}", f"{r['speed'] / best:.2f}×", f"{r['peak']:.2f}"]
            for name, r in (ours | peers).items()
        ),
    )


if __name__ == "__main__":
    main()
