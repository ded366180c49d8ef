"""`lowroll audit`: its figures, its verdict, its report and how it fails."""

import json
import re
import signal
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lowroll import Engine
from lowroll.analysis.audit import auditor, trainer
from lowroll.analysis.audit.results import VariantRatios
from lowroll.analysis.audit.verdict import verdict
from lowroll.analysis.statistics import Estimate, ratio_of_sums
from lowroll.tasks import BUILT_IN_PROMPTS
from lowroll.utils import memory

import simulation
import tiny

QUICK = ("--limit", 6, "--max-tokens", 8)
NAMES = ["bf16", "fp8_block, router quantized", "fp8_block, router kept"]


@pytest.fixture(autouse=True)
def _trainer_in_fp32(monkeypatch):
    for module in (auditor, trainer):
        monkeypatch.setattr(module, "trainer_dtype", lambda device: torch.float32)


def test_the_figures_equal_those_worked_out_by_hand(command, saved, tmp_path):
    model = saved("qwen3_moe")
    document = json.loads(command("audit", model, *QUICK, "-n", 2, "--json", "--out=a").stdout)
    assert document == json.loads((tmp_path / "a/audit.json").read_text())
    assert document["format_version"] == 1
    assert [variant["name"] for variant in document["variants"]] == NAMES

    chats = [[{"role": "user", "content": text}] for text in BUILT_IN_PROMPTS[:6]]
    hf_model = tiny.model("qwen3_moe")
    engine = Engine(model, "fp8")
    found = document["variants"][2]
    own, common = (e.generate(chats, n=2, max_tokens=8) for e in (engine, Engine(model)))
    tokens = [token for rollout in own for token in rollout.token_ids]
    gap = simulation.distributions(hf_model, own)[range(len(tokens)), tokens]
    gap -= torch.cat([rollout.logprobs for rollout in own])
    assert (found["tokens"], found["weight_bytes"]) == (len(tokens), engine.weight_bytes)
    assert found["kl"] == pytest.approx(-gap.mean().item(), abs=1e-5)
    assert found["k3_kl"] == pytest.approx((gap.exp() - gap - 1).mean().item(), rel=1e-2)
    assert found["tis_capped"] == (gap.exp() > 2).double().mean().item()

    logprobs, experts = zip(*engine.evaluate(common), strict=True)
    ours, theirs = torch.cat(logprobs), simulation.distributions(hf_model, common)
    kl = found["full_kl"]
    by_hand = (ours.exp() * (ours - theirs)).sum(1).mean().item()
    assert kl["value"] == pytest.approx(by_hand, rel=1e-3)
    assert kl["low"] < kl["value"] < kl["high"]
    changed = []
    for rollout, chosen in zip(common, experts, strict=True):
        logits = hf_model(torch.tensor([rollout.fed_ids]), output_router_logits=True).router_logits
        sampled = slice(len(rollout.prompt_ids) - 1, None)
        both = (ids[sampled].flatten(0, 1) for ids in (chosen, torch.stack(logits, 1).topk(2)[1]))
        changed += [set(a.tolist()) != set(b.tolist()) for a, b in zip(*both, strict=True)]
    assert found["changed_expert_sets"]["value"] == pytest.approx(np.mean(changed))
    assert any(changed)


@pytest.mark.parametrize(
    ("ratio", "words"),
    [
        (Estimate(1.1, 0.99, 1.21), "cannot be told apart from that with it kept (1.10×, 95%"),
        (Estimate(1.1, 1.01, 1.21), "is above that with it kept"),
        (Estimate(0.5, 0.4, 0.6), "is below that with it kept"),
        (Estimate(3.0), "needs more prompts to be compared with that with it kept (3.00×)"),
        (Estimate(14.83, 0.33, 660), "needs more prompts to be compared with that with it kept"),
    ],
)
def test_the_verdict_claims_only_what_the_intervals_support(ratio, words):
    figures = {"full_kl": Estimate(0.03, 0.02, 0.04), "weight_bytes": 9, "format": "fp8_block"}
    variants = [SimpleNamespace(name=n, router=n.split()[-1], **figures) for n in NAMES]
    comparison = VariantRatios(
        variant=NAMES[1], baseline=NAMES[2], full_kl_ratio=ratio, changed_expert_sets_ratio=None
    )
    lines = verdict(variants, [comparison], prompts=24)
    assert f"the KL {words}" in lines[1]
    assert lines[-1].startswith("Too few prompts") == ("needs more" in words)


def test_a_dense_model_with_too_few_prompts_gets_the_safe_advice(command, saved):
    result = command("audit", saved("llama"), "--limit", 2, "--max-tokens", 4)
    assert "router" not in result.stdout
    assert "Intervals need at least 5 prompts; this audit had 2." in result.stdout
    assert re.search(r"Too few prompts\..* about 24;", result.stdout)
    assert "Recommendation: fp8_block in exact mode." in result.stdout
    assert Path(result.stderr.split("Report: ")[1].strip()).is_file()


def test_the_report_loads_nothing_and_keeps_text_as_text(command, saved, tmp_path):
    prompt = '<script src="x.js"></script>{{ 1/0 }} & é'
    (tmp_path / "p.txt").write_text(prompt, encoding="utf-8")
    result = command("audit", saved("granitemoe"), *QUICK, "--prompts", "p.txt", "--out", "a")
    for label in ("tokens/s", "weights", "k3_kl", "changed expert sets", "capped by TIS"):
        assert label in result.stdout

    tags, links, text = [], [], []
    parser = HTMLParser()
    parser.handle_data = text.append
    parser.handle_starttag = lambda tag, attributes: (
        tags.append(tag),
        links.extend(value for key, value in attributes if key.endswith(("href", "src"))),
    )
    parser.feed((tmp_path / "a/report.html").read_text(encoding="utf-8"))
    assert (tags.count("svg"), tags.count("script")) == (5, 0)
    assert all(link.startswith("#") for link in links)
    assert prompt in "".join(text)


def test_an_audit_is_replaced_only_on_request(command, saved, tmp_path):
    (tmp_path / "audit.json").write_text("mine")
    arguments = ("audit", saved("llama"), *QUICK, "--out", tmp_path)
    assert "pass --overwrite" in command(*arguments).stderr
    assert (tmp_path / "audit.json").read_text() == "mine"
    assert command(*arguments, "--overwrite").returncode == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["audit.json", "report.html"]


def test_what_would_fail_at_the_end_is_refused_at_the_start(command, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(auditor, "Engine", None)
    (tmp_path / "file").touch()
    assert "Cannot write to file/a" in command("audit", saved("llama"), "--out=file/a").stderr
    monkeypatch.setattr(memory, "available", lambda: 2**29)
    assert "Not enough memory: the audit" in command("audit", saved("llama")).stderr


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGINT to send")
def test_ctrl_c_leaves_nothing(saved, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("hello\n" * 501)
    arguments = ["audit", saved("llama"), "--prompts", prompts, "--limit=500", "--max-tokens=400"]
    with subprocess.Popen(
        [sys.executable, "-m", "lowroll", *arguments],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert "Using the first 500" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert list(tmp_path.iterdir()) == [prompts]


def test_ctrl_c_while_writing_leaves_no_file(command, saved, tmp_path, monkeypatch):
    def write_half(path, text, **options):
        path.write_bytes(text[:100].encode())
        raise KeyboardInterrupt

    model = saved("llama")
    monkeypatch.setattr(Path, "write_text", write_half)
    assert command("audit", model, *QUICK, "--out", tmp_path).returncode == 130
    assert not list(tmp_path.iterdir())


def test_intervals_cover_the_truth_for_skewed_and_paired_data():
    random = np.random.default_rng(0)
    means, ratios = [], []
    for _ in range(300):
        difficulty = random.lognormal(-0.5, 1, 24)
        a, b = difficulty * random.lognormal(-0.125, 0.5, (2, 24))
        means.append(not ratio_of_sums(a, np.ones(24)).excludes(1))
        ratios.append(not ratio_of_sums(1.5 * a, b).excludes(1.5))
    assert 0.9 < np.mean(means) < 0.99
    assert 0.9 < np.mean(ratios) < 0.99
