"""Two layers at Qwen3-30B-A3B's widths, on a real GPU: every tile and split gives the same bits."""

import lora
import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from triton import knobs

from lowroll import Engine, make_exact
from lowroll.engine import core_of
from lowroll.kernels.triton import selftest

from checks import assert_exact, same_rollouts

SIZES = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
INTEGERS = ("int8", "int8_channel", "int4")
LENGTHS = (2500, 1, 510, 17, 1023, 100)


@pytest.mark.parametrize(
    ("format", "kv_format", "rank"),
    [
        ("fp8_block", "bf16", 0),
        ("nvfp4", "fp8", 0),
        ("bf16", "bf16", 0),
        *((each, "bf16", 0) for each in INTEGERS),
        ("nvfp4", "bf16", 16),
        ("fp8_block", "bf16", 40),
    ],
)
def test_no_bit_depends_on_the_step_and_every_binary_was_checked(
    device, format, kv_format, rank, monkeypatch, tmp_path
):
    monkeypatch.setattr(selftest, "_folder", lambda device: tmp_path)  # so that the checks do run
    monkeypatch.setattr(selftest, "_passed", set())
    config = Qwen3MoeConfig(vocab_size=4096, num_hidden_layers=2, **SIZES, **EXPERTS)
    with device:
        policy = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    prompts = [torch.randint(4096, (length,)).tolist() for length in LENGTHS]
    options = {"kv_format": kv_format, "calibration": prompts[2:4] if kv_format == "fp8" else None}
    engine = Engine(policy, format, device=device, kv_cache_tokens=2**14, **options)
    if rank:
        engine.sync(policy := lora.trained(engine, rank=rank))
        engine.generate(prompts[1:2], max_tokens=1)  # which checks the adapters' kernels
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda fn, **_: compiled.append(fn.name))
    scheduler = core_of(engine).scheduler
    results = []
    for tokens, sequences in ((512, 128), (8192, 128), (100, 3), (2048, 1)):
        scheduler.max_batch_tokens, scheduler.max_sequences = tokens, sequences
        scheduler.clear()
        results.append(engine.generate(prompts, n=4, max_tokens=6, top_p=0.9, ignore_eos=True))
    assert all(same_rollouts(results[0], other) for other in results[1:])
    assert compiled == []
    assert_exact(policy if rank else make_exact(policy, engine), results[0][::4])
