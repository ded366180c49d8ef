"""What an audit claims and recommends, and that its commands run."""

import html
import itertools
import json
import re
import shlex
import shutil
import subprocess
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lowroll import Engine
from lowroll.analysis.audit import AuditSettings, auditor, report, trainer
from lowroll.analysis.audit.advice import recommend
from lowroll.analysis.audit.variant_run import VariantRun
from lowroll.analysis.statistics import ratio_of_sums
from lowroll.utils import memory

QUICK = ("--limit", 6, "--max-tokens", 8)
SHORT_RUN = ("steps=1", "rollout.prompts=2", "rollout.n=2", "rollout.max_tokens=2", "eval.every=0")


@pytest.fixture(autouse=True)
def _in_fp32_and_without_plots(monkeypatch):
    monkeypatch.setattr(report, "variant_plots", lambda variants: {})  # which take most of the time
    for module in (auditor, trainer):
        monkeypatch.setattr(module, "trainer_dtype", lambda device: torch.float32)


@pytest.fixture
def audit(command):
    """A function that runs an audit into the folder `a`, and returns its JSON."""

    def document(*arguments):
        result = command("audit", *arguments, "--json", "--out=a", "--overwrite")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return document


def plant_kl(monkeypatch, floor, quantized):
    """Give each prompt this KL a token, or one from a list, whatever the tiny model's is."""

    def by_prompt(self, common):
        lengths = common.sum_by_prompt([len(r.token_ids) for r in self.rollouts])
        kl = floor if self.variant.format == "bf16" else quantized
        return lengths * np.array(kl), np.zeros(len(lengths))

    monkeypatch.setattr(VariantRun, "sums_by_prompt", by_prompt)


def test_one_token_of_a_formats_own_samples_changes_no_advice(audit, saved, monkeypatch):
    def advice(document):
        return [re.sub(r"^Against.*?Its KL|a cap of.*", "", line) for line in document["verdict"]]

    def with_an_outlier(model, runs, *others):
        score(model, runs, *others)
        runs[1].trainer_logprobs[0] = runs[1].trainer_logprobs[0].clone()
        runs[1].trainer_logprobs[0][0] += 2.5

    score = auditor._run_trainer
    before = audit(saved("llama"), *QUICK)
    monkeypatch.setattr(auditor, "_run_trainer", with_an_outlier)
    after = audit(saved("llama"), *QUICK)
    chi2 = [each["variants"][1]["mismatch"]["rollout_corr/chi2_token"] for each in (before, after)]
    assert chi2[0] < 1 < chi2[1]
    assert advice(after) == advice(before)
    assert after["recommendation"]["commands"] == before["recommendation"]["commands"]


def test_a_wide_interval_is_too_few_prompts(audit, saved, monkeypatch):
    plant_kl(monkeypatch, 1e-4, [1e-4, 1.1e-4, 0.9e-4, 1.5e-4, 2e-4, 8e-3])
    found = audit(saved("llama"), *QUICK)
    ratio = found["comparisons"][0]["full_kl_ratio"]
    verdict = " ".join(found["verdict"])
    assert ratio["low"] < 1 < 10 < ratio["value"]
    assert "cannot be told apart" not in verdict
    assert re.search(f"Too few prompts.* about {found['prompts_needed']:,}", verdict)
    assert "Too few prompts" in Path("a/report.html").read_text()


def test_as_many_prompts_as_are_asked_for_usually_settle_it():
    random = np.random.default_rng(0)
    settled = []

    def ratio(prompts):
        floor = random.lognormal(0, 1, prompts)
        return ratio_of_sums(2 * floor * random.lognormal(0, 1, prompts), floor)

    while len(settled) < 60:
        if needed := ratio(6).prompts_needed(6, 1):
            assert needed > 6
            settled.append(ratio(min(needed, 256)).prompts_needed(min(needed, 256), 1) is None)
    assert np.mean(settled) > 0.8


@pytest.mark.parametrize(
    ("seconds", "ratio", "words"),
    [
        ([0.5, 0.55], 1.9, "at 1.91× the speed here (1.82× to 2.00× in 6 timings)"),
        ([0.9, 1.1], 1.0, "not clearly faster or slower here"),
        ([0.3, 1.0], None, "No claim is made about its speed"),
    ],
)
def test_speed_is_claimed_only_if_timings_in_turns_agree(
    audit, saved, monkeypatch, seconds, ratio, words
):
    """The clock counts a second for each call in BF16, and these in turn for the format."""
    clock = [0.0]
    calls = []
    generate = Engine.generate
    durations = itertools.cycle(seconds)

    def on_the_clock(engine, *arguments, **options):
        calls.append(engine.plan.format)
        clock[0] += 1 if engine.plan.format == "bf16" else next(durations)
        return generate(engine, *arguments, **options)

    monkeypatch.setattr(Engine, "generate", on_the_clock)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    found = audit(saved("llama"), *QUICK)
    assert words in found["verdict"][1]
    assert ("× the speed" in found["verdict"][1]) == (ratio == 1.9)
    assert found["variants"][1]["speed"]["ratio"] == pytest.approx(ratio, abs=0.02)
    assert calls[-4:] == ["fp8_block", "bf16", "bf16", "fp8_block"]


def test_without_room_for_two_engines_speeds_are_not_compared(audit, saved, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 2**31)
    found = audit(saved("llama"), *QUICK)
    assert "Its speed is not compared" in found["verdict"][1]
    assert [len(each["speed"]["timings"]) for each in found["variants"]] == [6, 6]


def recommend_among(formats, floor=1e-4, **changes):
    """Recommend among formats, each with its bytes and its KL: one, or one for each prompt."""

    def variant(format, nbytes, kl):
        sums = np.broadcast_to(kl, 12)
        figures = {"full_kl": ratio_of_sums(sums, np.ones(12)), "kl_by_prompt": sums}
        return SimpleNamespace(
            format=format, router=None, weight_bytes=nbytes, speed=None, **figures
        )

    settings = {"model": "m", "formats": tuple(formats), "activations": None, "kv_format": "bf16"}
    settings |= {"keep": (), "n": 1, "max_tokens": 64, "temperature": 1.0, "seed": 0, **changes}
    variants = [variant("bf16", 200, floor), *(variant(k, *v) for k, v in formats.items())]
    return recommend(AuditSettings(**settings), variants, 12, Path("a"))


@pytest.mark.parametrize(
    ("formats", "options", "expected"),
    [
        ({}, {}, "bf16 tis"),
        ({}, {"floor": 0.02}, "bf16 exact"),
        ({"fp8_block": (100, 0.009)}, {}, "fp8_block tis"),
        ({"fp8_block": (100, [0.003, 0.015] * 6)}, {}, "fp8_block plan"),
        ({"fp8_block": (100, 0.029)}, {}, "fp8_block plan"),
        ({"fp8_block": (100, 0.031)}, {}, "fp8_block exact"),
        ({"fp8_block": (100, 0.02)}, {"floor": 0.006}, "fp8_block exact"),
        ({"fp8_block": (100, 0.02)}, {"activations": "static"}, "fp8_block exact"),
        ({"fp8_block": (100, 0.02)}, {"kv_format": "fp8"}, "fp8_block exact"),
        ({"nvfp4": (56, 0.2), "fp8_block": (100, 0.02)}, {}, "fp8_block plan"),
        ({"fp8_block": (100, 0.001), "nvfp4": (56, 0.009)}, {}, "nvfp4 tis"),
        ({"mxfp4": (53, 0.6), "nvfp4": (56, 0.2)}, {}, "nvfp4 exact"),
        ({"mxfp8": (103, [0.01, 0.022] * 6), "fp8_block": (100, 0.015)}, {}, "mxfp8 plan"),
    ],
)
def test_the_format_and_the_handling_follow_the_rule(formats, options, expected):
    found = recommend_among(formats, **options)
    assert f"{found.format} {found.handling}" == expected


@pytest.mark.parametrize(
    ("audited", "options", "hint"),
    [
        (["fp8_block"], {}, "--format int8 "),
        (["fp8_block", "int8"], {}, None),
        (["int8"], {}, None),
        (["int4"], {}, "--activations int8"),
        (["nvfp4"], {"activations": "int8"}, None),
        (["fp8_block"], {"device": "cuda"}, None),
        (["int8"], {"device": "cuda"}, "--format int8_channel"),
    ],
)
def test_a_faster_choice_is_named_unless_it_was_audited(audited, options, hint):
    formats = {format: (100 * place, 0.001) for place, format in enumerate(audited, start=1)}
    reason = recommend_among(formats, **options).reason
    assert hint in reason if hint else "--" not in reason


def test_at_a_large_kl_tis_is_not_the_fallback():
    advice = recommend_among({"nvfp4": (56, 0.12)})
    assert advice.handling == "exact"
    assert "Do not rely on TIS alone" in advice.reason


@pytest.mark.parametrize(("kl", "flag"), [(0.005, "rollout.quantize_head=true"), (0.02, "-head")])
def test_the_commands_have_int8_inputs_only_for_a_format_that_takes_them(kl, flag):
    options = {"activations": "int8", "quantize_head": True}
    for nvfp4_kl, chosen in ((kl, "nvfp4"), (0.2, "fp8_block")):
        found = recommend_among({"fp8_block": (100, kl), "nvfp4": (56, nvfp4_kl)}, **options)
        assert found.format == chosen
        assert ("activations" in found.commands[0]) == (chosen == "nvfp4")
        assert flag in found.commands[0]


@pytest.mark.parametrize(("kl", "handling"), [(0.005, "tis"), (0.02, "plan"), (0.5, "exact")])
def test_the_recommended_commands_run_with_the_audits_options(
    command, saved, monkeypatch, kl, handling
):
    plant_kl(monkeypatch, 1e-4, kl)
    model, prompts = "it's a $model", "[my] prompts.csv"
    shutil.copytree(saved("llama"), model)
    Path(prompts).write_text("prompt,true\n" + "".join(f"no,{n}+{n}=\n" for n in range(6)))
    Path("reward.py").write_text("def reward(prompt, text, answer):\n    return len(text)\n")
    options = ["--prompts", prompts, "--column=true", "--raw", "--max-tokens=4", "--out=an audit"]
    options += ["--format=fp8_channel", "--keep=*.o_proj", "--activations=none", "--kv-format=fp32"]
    shown = command("audit", model, *options, "--temperature=0.7").stdout
    found = json.loads(Path("an audit/audit.json").read_text())["recommendation"]
    assert (found["format"], found["handling"]) == ("fp8_channel", handling)
    for line in found["commands"]:
        assert f"  {line}\n" in shown.partition("Recommendation: ")[2]
        assert line in html.unescape(Path("an audit/report.html").read_text())
        name, *words = shlex.split(line)
        result = command(*words, *(SHORT_RUN if words[0] == "train" else ()))
        assert (name, result.returncode) == ("lowroll", 0), result.stderr

    config = json.loads(Path("runs/train/run.json").read_text())["config"]
    task, rollout = config["task"], config["rollout"]
    assert (task["prompts"], task["column"], task["raw"]) == (prompts, "true", True)
    assert (rollout["temperature"], rollout["kv_format"]) == (0.7, "fp32")
    assert config["mismatch"]["handling"] == ["exact" if handling == "exact" else "tis"]
    precision = {key: rollout[key] for key in ("format", "activations", "keep")}
    quantized = [e for e in Engine(model, **precision).plan.entries if e.scheme]
    assert {(e.scheme.name, e.activations) for e in quantized} == {("fp8_channel", "none")}
    assert not any("o_proj" in entry.name for entry in quantized)


def test_without_a_file_the_command_trains_on_gsm8k(command, audit, saved):
    (line,) = audit(saved("llama"), "--limit=2", "--max-tokens=2")["recommendation"]["commands"]
    Path("data").mkdir()
    for split in ("train", "test"):
        Path(f"data/{split}.jsonl").write_text('{"question": "1+1?", "answer": "#### 2"}\n')
    result = command(*shlex.split(line)[1:], "task.data=data", *SHORT_RUN)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_a_shell_hands_over_any_name_as_it_is():
    name = "a\x1b[2J 'b' \"c\" \\ $(d) \x9b\né"
    found = recommend_among({"fp8_block": (100, 0.02)}, model=name, keep=(name,))
    assert all(line.isprintable() for line in found.commands)
    program = "lowroll() { printf '%s\\0' \"$@\"; }\n" + "\n".join(found.commands)
    words = subprocess.check_output(["bash", "-c", program]).decode().split("\0")
    assert words.count(name) == 2
    assert tomllib.loads(words[words.index("train") + 1]) == {"model": name}
