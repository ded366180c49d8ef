"""How the stored files were made, for the recorder and the tests alike."""

import hashlib
import json
from pathlib import Path

import lowroll

from release.surface import PROMPTS

_STATIC = {"activations": "static", "calibration": PROMPTS}
CHECKPOINTS = {
    "fp8": ("fp8_block", {"dialect": "fp8"}),
    "modelopt": ("nvfp4", {"dialect": "modelopt", "kv_format": "fp8", **_STATIC}),
    "compressed-tensors": ("fp8_tensor", {"dialect": "compressed-tensors", **_STATIC}),
    "mxfp4": ("mxfp4", {"dialect": "mxfp4"}),
}
RUNS = {
    "full": ("optimizer.lr=1e-2", "mismatch.handling=exact"),
    "lora": ("optimizer.lr=1e-2", "mismatch.handling=exact", "lora.rank=2"),
}
EVAL = (
    *("eval", "model", "--data", "sums", "--max-tokens", 4, "--out", "answers"),
    *("--format", "fp8_block", "--format", "plan.json"),
)


def samples(engine):
    rollouts = engine.generate(PROMPTS, max_tokens=6, ignore_eos=True)
    return [[r.token_ids, r.logprobs.tolist(), r.experts.tolist()] for r in rollouts]


def resumable_conversion(out, **options):
    return lowroll.convert("model", out, "fp8_tensor", shard_size=4096, **_STATIC, **options)


def fingerprinted(versions, settings, pattern):
    """The release's digest of some work. It covers where the source's files lie, and their age."""
    paths = sorted(Path().glob(pattern))
    files = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in paths]
    return hashlib.sha256(json.dumps([versions, files, *settings]).encode()).hexdigest()
