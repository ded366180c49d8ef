"""The command as a whole: its start-up, `lowroll generate`, and its errors."""

import io
import json
import subprocess
import sys

import pytest

from lowroll import Engine
from lowroll.cli.terminal import sanitize

from outside import run_beside
from peers import TRITON


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


@pytest.mark.parametrize("name", [[], ["audit"], ["generate"], ["plan"], ["train"]], ids=str)
def test_help_imports_nothing_heavy(name):
    result = python("-X", "importtime", "-m", "lowroll", *name, "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Usage" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numba", "numpy", "matplotlib"}


def test_quantizing_and_metrics_work_without_transformers():
    program = """
import sys
sys.modules["transformers"] = None
import lowroll, torch
x = -torch.ones(2, 2)
print(lowroll.quantize(x).dequantize().sum().item(), lowroll.mismatch(x, x)["rollout_corr/kl"])
"""
    assert python("-c", program).stdout == "-4.0 0.0\n"


def test_generate_gives_what_the_engine_gives(command, saved):
    model = saved("granitemoe")
    options = ["--format", "fp8", "-n", 2, "--max-tokens", 5, "--seed", 3, "--top-k", 9]
    result = command("generate", model, "hi", "yo", *options, "--json", "--experts")
    document = json.loads(result.stdout)
    chats = [[{"role": "user", "content": text}] for text in ("hi", "yo")]
    rollouts = Engine(model, "fp8").generate(chats, n=2, max_tokens=5, seed=3, top_k=9)
    assert result.returncode == 0
    assert (document["format_version"], document["format"]) == (1, "fp8_block")
    assert [r["prompt"] for r in document["rollouts"]] == ["hi", "hi", "yo", "yo"]
    for record, rollout in zip(document["rollouts"], rollouts, strict=True):
        assert record["token_ids"] == rollout.token_ids
        assert record["logprobs"] == rollout.logprobs.tolist()
        assert record["experts"] == rollout.experts.tolist()


def test_generate_prints_plain_text_from_a_file(command, saved, tmp_path):
    (tmp_path / "prompts.csv").write_text("id;ask\r\n1;hello\r\n", encoding="utf-16")
    result = command("generate", saved("llama"), "--prompts=prompts.csv", "--column=ask", "--raw")
    assert result.stdout == sanitize(Engine(saved("llama")).generate(["hello"])[0].text) + "\n"


def test_generate_replaces_what_the_output_cannot_encode(command, saved, monkeypatch):
    arguments = ("generate", saved("llama"), "hi", "--max-tokens", 32)
    text = command(*arguments).stdout
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert command(*arguments).returncode == 0
    stream.flush()
    assert (
        stream.buffer.getvalue()
        == text.encode("cp1252", "replace")
        != text.encode("cp1252", "ignore")
    )


@pytest.mark.peer
def test_nothing_is_reported_leaked_with_triton_installed(saved):
    program = (
        "import os, runpy, triton; os.dup2(1, 2); runpy.run_module('lowroll', run_name='__main__')"
    )
    output = run_beside(TRITON, "-c", program, "plan", saved("llama"))
    assert "tensors quantized" in output
    assert "leaked" not in output


def test_text_cannot_drive_the_terminal(command, saved):
    result = command("plan", saved("llama"), "--format", "\x1b[2J[bold]")
    assert "\x1b" not in result.stderr
    assert "[bold]" in result.stderr
    assert sanitize("a\x1b[2J\n\x9b") == "a\\x1b[2J\n\\x9b"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "MODEL"], "Give prompts"),
        (["generate", "MODEL", ""], "Prompt 1 of 1 is empty"),
        (["generate", "MODEL", "x" * 600], "Prompt 1 of 1 is too long"),
        (["generate", "MODEL", "hi", "--format", "fp9"], "Unknown format 'fp9'"),
        (["generate", "MODEL", "--prompts", "gone.txt"], "Cannot read the prompt file gone.txt"),
        (["generate", "./no/such/folder", "hi"], "Unknown model"),
        (["plan", "MODEL", "--keep", "nothing"], "matches no tensor"),
        (["audit", "MODEL", "--format", "fp9"], "Unknown format 'fp9'"),
        (["audit", "MODEL", "--temperature", "0"], "must be above 0"),
        (["audit", "MODEL", "--column", "x"], "--prompts FILE"),
        (["audit", "MODEL", "--max-tokens", "600"], "too long"),
    ],
)
def test_bad_input_ends_with_status_2_and_one_line(command, saved, tmp_path, arguments, message):
    result = command(*(saved("granitemoe") if a == "MODEL" else a for a in arguments))
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr.splitlines()[-1]
    assert not list(tmp_path.iterdir())
