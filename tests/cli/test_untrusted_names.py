"""Names stay text in the terminal and in plots, and a plot shows the metrics that it names."""

import io
import json
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from lowroll.cli import terminal

NAMES = {"_cost_$a_$.json": "_cost_$a_$.json", "e\x1b[2J.json": "e\\x1b[2J.json"}
STORED_RUN = Path(__file__).parents[1] / "release/files/runs/full"


@pytest.fixture
def figures(monkeypatch):
    """The figures that get saved."""
    saved = []
    savefig = Figure.savefig

    def keeping(figure, *arguments, **options):
        saved.append(figure)
        savefig(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", keeping)
    return saved


def texts(figures):
    return [text.get_text() for figure in figures for text in figure.findobj(Text)]


def copy_run(folder, section, **settings):
    shutil.copytree(STORED_RUN, folder, ignore=shutil.ignore_patterns("checkpoints"))
    document = json.loads((STORED_RUN / "run.json").read_text())
    document["config"][section] |= settings
    Path(folder, "run.json").write_text(json.dumps(document))


@pytest.mark.parametrize("name", NAMES, ids=["math", "escape"])
def test_a_plans_name_in_an_audit(command, saved, figures, name):
    model = saved("qwen3_moe")
    command("plan", model, "--out", name)
    result = command("audit", model, "--format", name, "--limit=2", "--max-tokens=2", "--out=a")
    assert result.returncode == 0
    assert "\x1b" not in result.stdout + result.stderr
    assert NAMES[name] in result.stdout.partition("tokens/s")[0]
    assert f"{NAMES[name]}, router kept: rollouts" in result.stderr
    assert len(figures) == 5
    assert all(any(NAMES[name] in text for text in texts([figure])) for figure in figures)
    assert not any("mathdefault" in text for text in texts(figures))


def test_a_searchs_plot_has_plain_numbers(command, saved, figures):
    options = ["--max-bytes=+10%", "--limit=2", "--max-tokens=2", "--out", "$a_$.json"]
    assert command("plan", saved("llama"), *options).returncode == 0
    (axes,) = figures[0].axes
    labels = [text.get_text() for text in axes.get_yticklabels(which="both")]
    assert len({float(label) for label in labels if label}) >= 2


def test_the_names_of_runs(command, saved):
    for index, name in enumerate(NAMES):
        command("plan", saved("llama"), "--out", name)
        copy_run(str(index), "rollout", format=name)
    result = command("plot", 0, 1, "--out", "runs.svg")
    assert (result.returncode, result.stderr) == (0, "")
    ElementTree.parse("runs.svg")
    assert all(f"<!-- {shown} -->" in Path("runs.svg").read_text() for shown in NAMES.values())


@pytest.mark.parametrize("task", ["arithmetic", "prompts"])
def test_only_the_overall_rewards_are_plotted(command, figures, task):
    own = {"name": None, "prompts": "p.txt", "reward": "r.py:r"}
    plain = {"name": task, "prompts": None, "eval_prompts": None, "answer_column": None}
    copy_run("run", "task", **(own if task == "prompts" else plain | {"column": None}))
    row = {"training/global_step": 1, "critic/score/mean": 0.25, "rollout_corr/k3_kl": 0.125}
    row |= {f"val-core/{task}/reward/mean@4": 0.5, "val-core/openai/gsm8k/reward/mean@4": 9}
    row |= {f"val-core/{task}/hard/reward/mean@4": 9, f"val-aux/{task}/acc/mean@4": 9}
    Path("run/metrics.jsonl").write_text(json.dumps(row | {"critic/score/mean/hard": 9}) + "\n")
    assert command("plot", "run").returncode == 0
    assert [list(axes.lines[0].get_ydata()) for axes in figures[0].axes] == [[0.25], [0.5], [0.125]]


def test_what_is_printed_above_the_bars_is_sanitized(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    terminal.progress_bars().console.print("[red]a\x1b[2J")
    assert stream.getvalue() == "[red]a\\x1b[2J\n"


def test_many_formats_are_split_over_tables_that_fit(capsys):
    names = [f"format_{'x' * 30}_{index}" for index in range(9)]
    terminal.echo_columns([["", *names], ["weights", *["1 GiB"] * 9]])
    shown = capsys.readouterr().out
    assert all(name in shown for name in names)
    assert shown.count("weights") == 3
