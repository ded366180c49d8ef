"""The two promises: the release's surface stays, and the files that it wrote still open.

tests/release/record.py made the pins. Adding to the surface passes; removing or renaming fails.
"""

import hashlib
import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest

import lowroll

import folders
from release import surface
from release.stored import CHECKPOINTS, EVAL, RUNS, fingerprinted, resumable_conversion, samples
from serving import eventually, served

PINS = Path(__file__).parent / "release"
RELEASED = json.loads((PINS / "surface.json").read_text())
EXPECTED = json.loads((PINS / "files/expected.json").read_text())


@pytest.fixture(autouse=True)
def _among_the_stored_files(tmp_path, monkeypatch):
    shutil.copytree(PINS / "files", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def assert_kept(part, facts):
    assert {name: facts.get(name, "GONE") for name in RELEASED[part]} == RELEASED[part]


def test_routes_names_and_signatures():
    with served(lowroll.Engine("model", "fp8")) as url:
        assert_kept("routes", surface.route_facts(url))
        assert_kept("python", surface.python_facts(url))


def test_flags_and_their_defaults():
    facts = surface.flag_facts()
    for name, count in RELEASED["flags"].items():
        if name.endswith(" requires") and name in facts:  # to require less breaks no caller
            facts[name] = max(facts[name], count)
    assert_kept("flags", facts)


@pytest.mark.parametrize("name", surface.COMMANDS)
def test_json_keys(command, name):
    assert_kept(name, surface.document_facts(name, command))
    if name == "train":
        assert_kept("settings", surface.setting_facts("trained"))


@pytest.mark.parametrize("dialect", CHECKPOINTS)
def test_checkpoints_give_the_same_bits(dialect):
    kv_format = CHECKPOINTS[dialect][1].get("kv_format", "bf16")
    engine = lowroll.Engine(f"checkpoints/{dialect}", kv_format=kv_format)
    assert samples(engine) == EXPECTED["samples"][dialect]


def test_a_plan_gives_the_same_bits():
    assert samples(lowroll.Engine("model", "plan.json")) == EXPECTED["samples"]["plan"]


@pytest.mark.parametrize("source", ["layout.json", "checkpoints/modelopt"])
def test_a_layout_is_read_whole_and_written_alike(command, source):
    assert command("layout", source, "--out", "again.json").returncode == 0
    assert Path("again.json").read_bytes() == Path("layout.json").read_bytes()


def test_an_update_and_a_delta_land():
    engine = lowroll.Engine("model", "fp8")
    with engine.watch("watched"):
        for number, name in enumerate(["whole.update", "delta.update"], start=1):
            result = Path(name).rename(Path("watched", name)).with_suffix(".result")
            eventually(result.exists)
            assert json.loads(result.read_text()) == {"version": number}
            assert samples(engine) == EXPECTED["samples"][name]


@pytest.mark.parametrize("run", RUNS)
def test_runs_resume_as_they_would_have(command, run):
    folder = Path("runs", run)
    before = (folder / "metrics.jsonl").read_text()
    result = command("train", "run.toml", *RUNS[run], "steps=2", "--out", folder, "--json")
    metrics = json.loads(result.stdout)["metrics"]
    expected = {k: v for k, v in EXPECTED["metrics"][run].items() if not k.startswith("timing_s")}
    # After the update, the last bits of a CPU's gradients could change a held-out sample.
    compared = [name for name in expected if not name.startswith("val-core")]
    assert metrics.keys() >= expected.keys()
    assert [metrics[k] for k in compared] == pytest.approx(
        [expected[k] for k in compared], rel=1e-3, abs=1e-6
    )
    assert (folder / "metrics.jsonl").read_text().startswith(before)
    state = json.loads((folder / "checkpoints/step-000002/trainer/state.json").read_text())
    assert (state["step"], state["drawn"], state["updates"]) == (2, 8, 2)


def test_stored_runs_are_plotted(command):
    assert command("plot", "runs/full", "runs/lora", "--out", "both.svg").returncode == 0
    assert "rank=2" in Path("both.svg").read_text()


def test_an_interrupted_conversion_resumes():
    versions = [version("lowroll"), version("transformers")]
    identity = fingerprinted(versions, EXPECTED["fingerprinted"]["conversion"], "model/*")
    folders.edit_json(Path(".unfinished.partial/state.json"), lambda s: s.update(identity=identity))
    resumed, whole = resumable_conversion("unfinished"), resumable_conversion("whole")
    assert resumed.bytes_resumed > resumed.bytes_after / 2
    assert folders.contents(resumed.path) == folders.contents(whole.path)


def test_stored_answers_are_not_asked_again(command):
    for path in list(Path("answers").iterdir()):
        header, *answers = map(json.loads, path.read_text().splitlines())
        covered = EXPECTED["fingerprinted"][header["format"]]
        header["fingerprint"] = fingerprinted(version("lowroll"), covered, "model/[cm]o*")[:32]
        settings = {key: value for key, value in header.items() if key != "format_version"}
        key = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]
        answers[0]["text"] = "#### 10"  # which the model would never say
        moved = path.rename(path.with_name(f"{path.name.rpartition('-')[0]}-{key}.jsonl"))
        moved.write_text("".join(json.dumps(line) + "\n" for line in (header, *answers)))
    results = json.loads(command(*EVAL, "--json").stdout)["results"]
    assert [result["strict"]["value"] for result in results] == [pytest.approx(1 / 3)] * 2


def test_stored_rollouts_are_audited(command):
    result = command("audit", "model", "--rollouts", "rollouts.json", "--format", "bf16", "--json")
    found, stored = json.loads(result.stdout), json.loads(Path("rollouts.json").read_text())
    assert found["tokens"] == sum(len(each["token_ids"]) for each in stored["rollouts"])
    assert (found["rollouts"], found["causes"]) == (6, [])
