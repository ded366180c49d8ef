"""The settings that `lowroll train --help` lists.

They are written out because importing `train.config` imports torch. A test keeps the two equal.
"""

from textwrap import TextWrapper

from lowroll.cli.options import ACTIVATIONS, FORMATS

SETTINGS = {
    "": "model out steps=100 seed=0 device=cpu tensorboard=false samples=8",
    "task": (
        "name data largest=99 prompts eval_prompts column answer_column raw=false "
        "filter_overlong_prompts=false chat_template_kwargs continue_final_message=false reward "
        "reward_weights reward_kwargs reward_workers=8 reward_timeout=300 reward_on_timeout "
        "tools environment environment_factory"
    ),
    "rollout": (
        "format=fp8_block activations keep quantize_router=false quantize_head=false "
        "kv_format=bf16 prompts=8 n=8 max_tokens=128 temperature=1 top_p=1 top_k=0 stop "
        "skip_special_tokens=true max_turns=8 max_length tool_timeout=60 max_tool_output=10000 "
        "url served_model sync_folder transport colocate=false tolerance staleness=0"
    ),
    "mismatch": (
        "handling=tis bypass=false loss_type=ppo_clip rollout_is=token rollout_is_threshold=2 "
        "rollout_is_batch_normalize=false rollout_rs=seq_mean_k3 rollout_rs_threshold=0.01 "
        "count_rejected=false top_logprobs=128"
    ),
    "grpo": (
        "mini_batches=1 loss_mode=vanilla clip_ratio_low=0.2 clip_ratio_high=0.28 clip_ratio_c=3 "
        "loss_agg_mode=token-mean norm_adv_by_std_in_grpo=true filter_groups=false "
        "max_num_gen_batches=10 overlong_buffer=0 overlong_penalty=1 kl_coef=0"
    ),
    "optimizer": (
        "lr=1e-6 warmup_steps=0 betas=[0.9,0.999] eps=1e-8 weight_decay=0 grad_clip=1 "
        "dtype=bfloat16 micro_batch_tokens=2048 activation_checkpointing"
    ),
    "lora": "rank=0 alpha=32 targets merge=true",
    "eval": "every=10 limit=128 n=1 temperature=0",
    "checkpoint": "every=10 keep=1",
    "cluster": "ray ranks=1 replicas=1 cpus=1",
}
"""Each section's keys, with their defaults."""

_CHOICES = {
    "task.name": "gsm8k or arithmetic. For your own, give task.prompts=FILE and "
    "task.reward=file.py:function.",
    "task.tools": "file.py:function, or a list of them. task.environment names a class with "
    "step(message), and task.environment_factory one in TRL's convention.",
    "rollout.format": f"{FORMATS}, bf16, a plan's .json, or stored, which is the default for a "
    "quantized model.",
    "rollout.activations": ACTIVATIONS,
    "mismatch.handling": "none, tis, rejection, replay, score_centering or exact.",
    "grpo.loss_mode": "vanilla, gspo, cispo, dppo_tv or dppo_kl. Each has its own default clips.",
    "lora.merge": "false trains the adapters on the engine's packed weights, with no mismatch. A "
    "quantized model implies it.",
}


def _format_rows(rows: dict[str, str]) -> str:
    """Lay out titled rows as a paragraph that the help does not wrap again."""
    indent = max(map(len, rows)) + 2
    wrapper = TextWrapper(width=76, subsequent_indent=" " * indent, break_on_hyphens=False)
    lines = [wrapper.fill(title.ljust(indent) + text) for title, text in rows.items()]
    return "\b\n" + "\n".join(lines)


_SECTIONS = {f"{section}." if section else "(top)": keys for section, keys in SETTINGS.items()}
EPILOG = (
    "Settings and their defaults, by section. docs/training.md explains each.\n\n"
    f"{_format_rows(_SECTIONS)}\n\n{_format_rows(_CHOICES)}"
)
