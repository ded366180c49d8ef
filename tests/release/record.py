"""Write the pins of a release: surface.json, and the stored files in files/.

The pins in this folder are commit 0399256's, and no later code may write them again:

    git archive 0399256 src | tar -x -C RELEASE
    PYTHONPATH=RELEASE/src:tests:benchmarks python tests/release/record.py
"""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import lowroll
from lowroll.sync.folder import FolderSender

import moe_types
import tiny
from release import surface
from release.stored import CHECKPOINTS, EVAL, RUNS, fingerprinted, resumable_conversion, samples
from serving import served

HERE = Path(__file__).resolve().parent
# The rotary frequencies are powers of two, so no CPU's `pow` can round them differently.
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 256.0},
    "tie_word_embeddings": True,
}
TEXTS = {
    "rewards.py": (
        "def score(prompt, text, answer):\n"
        '    return sum(map(text.count, "aeiou" + answer)) + len(text) % 2\n'
    ),
    "prompts.csv": "prompt,gold\n" + "".join(f"Say {n},{n}\n" for n in range(7)),
    "run.toml": (
        'model = "model"\nrollout = {prompts = 4, n = 4, max_tokens = 5}\n\n[task]\n'
        'prompts = "prompts.csv"\neval_prompts = "prompts.csv"\nanswer_column = "gold"\n'
        'reward = "rewards.py:score"\n'
    ),
    **{
        f"sums/{split}.jsonl": "".join(
            json.dumps({"question": f"{n}+{n}?", "answer": f"#### {2 * n}"}) + "\n" for n in numbers
        )
        for split, numbers in (("train", range(5)), ("test", range(5, 8)))
    },
}


def command(*arguments):
    words = [sys.executable, "-m", "lowroll", *map(str, arguments)]
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.returncode in (0, 1), result.stderr
    return result


@contextlib.contextmanager
def hashed_settings(found, name):
    """Note what a fingerprint covers beside the versions and the files, which are local."""
    with mock.patch("hashlib.sha256", wraps=hashlib.sha256) as spy:
        yield
    texts = (call.args[0] for call in spy.call_args_list if call.args)
    found[name] = next(json.loads(text)[2:] for text in texts if b'"0.1.0"' in text[:12])


def record_inputs():
    Path("sums").mkdir()
    for name, text in TEXTS.items():
        Path(name).write_text(text)
    tiny.save(moe_types.model("qwen3_moe", moe_intermediate_size=32, **SIZES), "model")


def record_checkpoints():
    expected = {}
    for name, (format, options) in CHECKPOINTS.items():
        source = moe_types.model("gpt_oss", **SIZES).bfloat16() if name == "mxfp4" else "model"
        folder = lowroll.convert(source, f"checkpoints/{name}", format, **options).path
        for path in (*folder.glob("tokenizer*"), *folder.glob("*.jinja")):
            path.unlink()
        expected[name] = samples(lowroll.Engine(folder, kv_format=options.get("kv_format", "bf16")))
    command("layout", "checkpoints/modelopt", "--out", "layout.json")
    command("plan", "model", "--format", "nvfp4", "--keep", "self_attn", "--out", "plan.json")
    return expected | {"plan": samples(lowroll.Engine("model", "plan.json"))}


def record_updates():
    engine, policy, expected = lowroll.Engine("model", "fp8"), surface.load_policy(), {}
    with tempfile.TemporaryDirectory() as folder, engine.watch(folder):
        sender, write = FolderSender(folder), FolderSender._write
        for name, layer in (("whole", "q_proj"), ("delta", "v_proj")):

            def copying(self, buckets, name=name):
                Path(f"{name}.update").write_bytes(data := b"".join(buckets))
                return write(self, [data])

            getattr(policy.model.layers[0].self_attn, layer).weight.data[:3].neg_()
            with mock.patch.object(FolderSender, "_write", copying):
                sender.sync(policy)
            assert sender.last_update.delta == (name == "delta")
            expected[f"{name}.update"] = samples(engine)
    return expected


def record_runs():
    expected = {}
    for name, overrides in RUNS.items():
        arguments = ("train", "run.toml", *overrides, "--out", f"runs/{name}")
        command(*arguments, "steps=1")
        Path(f"runs/{name}/plot.png").unlink()
        with copy_of_the_files():
            expected[name] = json.loads(command(*arguments, "steps=2", "--json").stdout)["metrics"]
    return expected


def record_unfinished_work():
    from lowroll.engine.loading import fingerprint

    covered = {}
    with hashed_settings(covered, "conversion"), contextlib.suppress(KeyboardInterrupt):
        written = []

        def interrupt(stage, amount, total):
            written.append(amount * (stage == "writing"))
            if sum(written) > 0.8 * (total or 2**62):
                raise KeyboardInterrupt

        resumable_conversion("unfinished", progress=interrupt)
    command(*EVAL)
    options = {"activations": None, "kv_format": "bf16", "keep": None, "calibration": None}
    for format in ("fp8_block", "plan.json"):
        with hashed_settings(covered, format):
            expected = fingerprint("model", format, **options)
        assert fingerprinted("0.1.0", covered[format], "model/[cm]o*")[:32] == expected
    return covered


@contextlib.contextmanager
def copy_of_the_files():
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(HERE / "files", folder, dirs_exist_ok=True)
        with contextlib.chdir(folder):
            yield


def main():
    (HERE / "files").mkdir()
    os.chdir(HERE / "files")
    record_inputs()
    expected = {"samples": record_checkpoints() | record_updates(), "metrics": record_runs()}
    expected["fingerprinted"] = record_unfinished_work()
    sampled = command("generate", "model", "hi", "yo", "-n", 3, "--max-tokens", 16, "--json")
    Path("rollouts.json").write_text(json.dumps(json.loads(sampled.stdout)))
    Path("expected.json").write_text(json.dumps(expected))
    for path in Path().rglob("*lock"):
        path.unlink()
    for path in Path("runs").rglob("README.md"):  # peft's blank model card
        path.unlink()

    with copy_of_the_files(), served(lowroll.Engine("model", "fp8")) as url:
        facts = {"routes": surface.route_facts(url), "python": surface.python_facts(url)}
        facts["flags"] = surface.flag_facts()
        facts |= {name: surface.document_facts(name, command) for name in surface.COMMANDS}
        facts["settings"] = surface.setting_facts("trained")
    (HERE / "surface.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    main()
