"""Attribution, the search for a plan, and plans as files."""

import copy
import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lowroll
from lowroll import Engine, LowrollError, make_exact
from lowroll.analysis.audit.results import AUDIT_FORMAT
from lowroll.analysis.mixed_precision import BASELINE, MixedPrecisionModel
from lowroll.analysis.search.frontier import Frontier, GroupOption
from lowroll.analysis.sensitivity import estimate_sensitivity
from lowroll.analysis.statistics import full_kl
from lowroll.planning import plan_file

import families
import folders
import tiny
from checks import assert_exact, same_rollouts

PROMPTS = [[(11 * i + 5 * j) % 250 for i in range(4 + j)] for j in range(8)]
SENSITIVE = "model.layers.1.self_attn.o_proj"
SHORT = ["--limit", 10, "--max-tokens", 8, "-n", 1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A tiny MoE in which one small matrix matters far more than any other."""
    hf_model = tiny.model("qwen3_moe", **tiny.GROUPED)
    with torch.no_grad():
        for name, weight in hf_model.named_parameters():
            if "o_proj" in name or "down_proj" in name:
                weight.mul_(2 if SENSITIVE in name else 0.125)
    return tiny.save(hf_model, tmp_path_factory.mktemp("sensitive"))


def mixed_model_of(folder, format):
    mixed = MixedPrecisionModel(
        str(folder),
        {BASELINE: lowroll.plan(folder, "bf16"), "low": lowroll.plan(folder, format)},
        "bf16",
    )
    rollouts = Engine(folder).generate(PROMPTS, n=2, max_tokens=24, ignore_eos=True)
    return mixed, rollouts, mixed.reference_batches(rollouts)


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss", "nemotron_h", "llama4"])
def test_estimates_are_the_kl_of_real_ablations_on_fixed_routes(name, tmp_path):
    families.model(name).save_pretrained(tmp_path)
    mixed, rollouts, batches = mixed_model_of(tmp_path, "fp8_block")
    evaluated = torch.cat([rows for rows, _ in Engine(tmp_path, "fp8").evaluate(rollouts)])
    whole = torch.cat([mixed.forward(batch, mixed.uniform("low"))[0] for batch in batches])
    assert full_kl(whole, evaluated).max() < 1e-10
    costs = estimate_sensitivity(mixed, batches, ["low"])
    assert len(costs) >= 6
    for group, cost in costs.items():
        measured = mixed.kl(batches, {group: "low"}, kv_format="fp32", replay=True).mean()
        assert 1 / 2 < cost["low"].direct / measured < 2, group


@given(
    st.lists(st.tuples(st.integers(1, 9), st.floats(0, 1)), min_size=1, max_size=8), st.floats(0, 1)
)
def test_an_assignment_keeps_to_its_bytes_and_leaves_no_upgrade_that_fits(groups, share):
    options = {
        str(i): [
            GroupOption("4", size, kl),
            GroupOption("8", 2 * size, kl / 10),
            GroupOption("16", 4 * size, 0),
        ]
        for i, (size, kl) in enumerate(groups)
    }
    frontier = Frontier(options)
    budget = frontier.min_bytes + int(share * (frontier.max_bytes - frontier.min_bytes))

    def sizes(assignment):
        return {
            g: next(o.nbytes for o in options[g] if o.weight_set == name)
            for g, name in assignment.items()
        }

    chosen = sizes(frontier.within(budget))
    spare = budget - sum(chosen.values())
    assert spare >= 0
    assert not any(0 < o.nbytes - chosen[g] <= spare for g in options for o in options[g])
    assert sum(sizes(frontier.last_layers(budget)).values()) >= budget


def test_a_search_finds_the_sensitive_matrix_and_its_plan_works_wherever_a_format_does(
    model, command
):
    options = ["--format", "nvfp4", "--max-bytes", "+7%", "--out", "p.json", "--json"]
    result = command("plan", model, *options, *SHORT)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)["measured"]
    document = json.loads(Path("p.json").read_text())
    assert found == document["measured"]
    assert (
        found["chosen"]["nbytes"]
        <= 1.07 * found["default"]["nbytes"]
        <= 1.07 * found["last_layers"]["nbytes"]
    )
    assert found["to_default"]["high"] < 0.8
    formats = {name: each["format"] for name, each in document["tensors"].items()}
    assert formats[f"{SENSITIVE}.weight"] != "nvfp4_mse"
    assert {"nvfp4_mse", "fp8_block"} <= set(formats.values())
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")

    engine = Engine(model, "p.json")
    assert engine.plan.bytes_after == found["chosen"]["nbytes"]
    expected = folders.sample(engine)
    assert same_rollouts(folders.sample(Engine(model, engine.plan)), expected)
    assert command("convert", model, "out", "--format", "p.json").returncode == 0
    assert command("check", "out", "--against", model).returncode == 0
    assert same_rollouts(folders.sample(Engine("out")), expected)
    policy = lowroll.policy.trainer_model.load(model, torch.bfloat16)
    assert_exact(make_exact(policy, Path("p.json")), expected)
    Path("t.toml").write_text(
        f"model = '{model}'\nsteps = 1\ntask.name = 'arithmetic'\ntask.largest = 3"
    )
    for arguments in (
        ["train", "t.toml", "mismatch.handling=exact", "rollout.max_tokens=2"],
        ["generate", model, "Hi", "--max-tokens", 2],
        ["backends", model],
        ["audit", model, *SHORT],
    ):
        assert command(*arguments, "--format", "p.json").returncode == 0, arguments


def test_a_budget_of_kl_is_met_and_a_target_gets_one_format(model, command):
    options = ["plan", model, "--format", "nvfp4", "--out", "p.json", "--overwrite", *SHORT]
    refusal = command(*options, "--max-kl", 1e-12)
    assert refusal.returncode == 2
    floor = float(refusal.stderr.rpartition("--max-kl ")[2].rstrip(").\n"))
    assert "held-out prompts" in command(*options, "--max-kl", 2e-3, "--target", "vllm").stdout
    document = json.loads(Path("p.json").read_text())
    assert {each["format"] for each in document["tensors"].values()} == {"nvfp4_mse", "bf16"}
    assert (
        floor
        < document["measured"]["chosen"]["kl"]["value"]
        < 2e-3
        < document["measured"]["default"]["kl"]["value"]
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--format=nvfp4", "--activations=int8"], {("nvfp4_mse", "int8"), ("int8", None)}),
        (["--format=int4"], {("int4", None), ("int8", "none")}),
    ],
)
def test_a_search_on_integers_rises_to_int8_and_counts_the_head(model, command, options, expected):
    budget = ["--quantize-head", "--max-bytes=+7%", "--out=p.json"]
    result = command("plan", model, *options, *budget, *SHORT)
    assert result.returncode == 0, result.stderr
    document = json.loads(Path("p.json").read_text())
    assert document["tensors"].pop("lm_head.weight")["format"] == "int8"
    found = {(each["format"], each.get("activations")) for each in document["tensors"].values()}
    assert found - {("bf16", None)} == expected
    chosen, default = (document["measured"][name]["nbytes"] for name in ("chosen", "default"))
    assert 1.05 * default < lowroll.plan(model, "p.json").bytes_after == chosen <= 1.07 * default


@pytest.mark.exhaustive
def test_an_explanation_includes_an_int8_head(command):
    model = tiny.save(tiny.model("qwen2", tie_word_embeddings=True, **tiny.GROUPED), Path("m"))
    options = ["--format=int8", "--keep=layers", "--kv-format=fp32", "--quantize-head"]
    audit = json.loads(command("audit", model, *options, *SHORT, "--explain", "--json").stdout)
    (found,) = audit["explanations"]
    assert audit["settings"]["quantize_head"]
    assert min(found["sources"]["weights"], found["sources"]["activations"]) > 1e-6
    assert "other than bf16" in command("audit", model, "--format=bf16", options[-1]).stderr


def test_an_explanation_adds_up_and_names_the_costliest_group(model, command):
    Path("prompts.txt").write_text(
        "".join(f"<script>alert({n})</script> $x^{n}$\n" for n in range(6))
    )
    options = ["--prompts", "prompts.txt", "--raw", "--max-tokens", 12, "--kv-format", "fp8"]
    result = command("audit", model, "--explain", *options, "--out", "out")
    assert result.returncode == 0, result.stderr
    audit = json.loads(Path("out/audit.json").read_text())
    assert json.loads(json.dumps(AUDIT_FORMAT.read(Path("out/audit.json")).document())) == audit
    (found,) = audit["explanations"]
    assert found["full_kl"]["value"] == pytest.approx(
        audit["variants"][2]["full_kl"]["value"], rel=0.05
    )
    assert sum(found["sources"].values()) == pytest.approx(found["full_kl"]["value"])
    assert all(found["sources"][name] > 0 for name in ("weights", "activations", "kv_cache"))
    top = max(found["groups"], key=lambda group: group["kl"])
    assert top == max(found["groups"], key=lambda group: group["ablated"] or 0)
    # What comes before the sensitive matrix is magnified by it, and what comes after is not.
    assert all(group["kl"] < top["kl"] / 20 for group in found["groups"] if group["layer"] > 1)
    assert 1 / 2 < top["kl"] / top["ablated"] < 2
    for buckets in (found["by_position"], found["by_probability"]):
        assert sum(each["tokens"] for each in buckets) == audit["common_tokens"]
    assert "By source: weights" in result.stdout
    page = Path("out/report.html").read_text()
    assert "&lt;/script&gt;" in page.partition("The worst tokens")[2].partition("</table>")[0]
    assert "script>" not in page
    assert "<image" not in page


def test_an_explanation_is_of_the_kl_at_the_audits_temperature(model, command):
    result = command("audit", model, *SHORT, "--explain", "--temperature", 0.4, "--json")
    audit = json.loads(result.stdout)
    (found,) = audit["explanations"]
    assert found["full_kl"]["value"] == pytest.approx(
        audit["variants"][2]["full_kl"]["value"], rel=0.05
    )
    top = max(found["groups"], key=lambda group: group["kl"])
    assert 1 / 2 < top["kl"] / top["ablated"] < 2


def test_a_search_says_when_it_had_too_few_prompts(saved, command):
    options = ["--max-bytes", "+10%", "--out", "p.json", "--limit", 4, "--max-tokens", 2]
    shown = command("plan", saved("llama"), *options).stdout
    assert "95% intervals" not in shown
    assert "Too few prompts" in shown
    assert json.loads(Path("p.json").read_text())["measured"]["prompts_needed"] == 48


def test_a_plan_is_saved_whole_and_refused_for_another_model(model, saved, tmp_path):
    plan = lowroll.plan(
        model, "fp8_channel", activations="static", keep=["layers.0"], quantize_router=True
    )
    plan_file.save(plan, "the/model", path := tmp_path / "p.json")
    assert plan_file.PrecisionMap.of(lowroll.plan(model, path)) == plan_file.PrecisionMap.of(plan)
    document = json.loads(path.read_text())
    path.write_text(json.dumps(document, indent=1), encoding="utf-16", newline="\r\n")
    assert lowroll.plan(model, str(path)).quantized.keys() == plan.quantized.keys()
    with pytest.raises(
        LowrollError, match=r"made for the/model \(qwen3_moe\), not for .*tiny.*differ in"
    ):
        Engine(saved("qwen3_moe"), path)
    with pytest.raises(LowrollError, match="settles what is kept"):
        Engine(model, path, keep=["o_proj"])
    typo = copy.deepcopy(document)
    typo["tensors"][f"{SENSITIVE}.weight"]["format"] = "nvpf4"
    for text, message in [
        (json.dumps(typo), "o_proj.weight: Unknown format 'nvpf4'"),
        (json.dumps(document | {"format_version": 2}), "later release"),
        ("{}", "is not a plan .* lacks 'format_version'"),
        ("[" * 10**5, "is not a plan"),
    ]:
        path.write_text(text)
        with pytest.raises(LowrollError, match=message):
            lowroll.plan(model, path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--max-bytes", "1KB", "--out", "p.json"], "The smallest takes"),
        (["--max-kl", 0.1], "needs --out"),
        (["--max-kl", 0, "--out", "p.json"], "must be a positive number"),
        (["--max-kl", 1, "--max-bytes", "1GB", "--out", "p.json"], "either --max-kl or"),
        (["--max-bytes", "lots", "--out", "p.json"], "must be a size"),
        (["--out", "absent/p.json"], "a folder that exists"),
        (["--max-kl", 1, "--out", "p.json", "--format", "bf16"], "a quantized --format"),
    ],
)
def test_a_bad_budget_is_refused_before_anything_is_written(model, command, options, message):
    result = command("plan", model, *options)
    assert (result.returncode, list(Path().iterdir())) == (2, [])
    assert message in result.stderr
