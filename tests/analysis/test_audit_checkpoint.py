"""`lowroll audit CHECKPOINT --against SOURCE`."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from lowroll import Engine
from lowroll.analysis.audit import auditor, report, trainer
from lowroll.analysis.audit.results import AUDIT_FORMAT
from lowroll.analysis.audit.variant_run import VariantRun
from lowroll.formats import FP32
from lowroll.formats.scheme import integer_scheme
from lowroll.tasks import BUILT_IN_PROMPTS

import families
import folders
import serving
import simulation
import tiny

QUICK = ("--limit", 5, "--max-tokens", 4)
SHORT_RUN = ("steps=1", "rollout.prompts=2", "rollout.n=2", "rollout.max_tokens=2", "eval.every=0")
STATIC = {"activations": "static", "kv_format": "fp8", "keep": ["self_attn"]}


@pytest.fixture(autouse=True)
def _in_fp32_and_without_plots(monkeypatch):
    monkeypatch.setattr(report, "variant_plots", lambda variants: {})
    monkeypatch.setattr(report, "explanation_plots", lambda explanation: {})
    for module in (auditor, trainer):
        monkeypatch.setattr(module, "trainer_dtype", lambda device: torch.float32)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save(families.model("qwen3_moe"), tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def nvfp4(source, tmp_path_factory):
    """A checkpoint as NVIDIA's are: only experts quantized, with static input and KV scales."""
    return folders.convert(source, tmp_path_factory.mktemp("nvfp4") / "out", "nvfp4", **STATIC)


@pytest.fixture(scope="module")
def fp8(source, tmp_path_factory):
    return folders.convert(source, tmp_path_factory.mktemp("fp8") / "out", "fp8_block")


@pytest.fixture
def audit(command):
    def document(checkpoint, source, *options):
        arguments = checkpoint, "--against", source, *QUICK, *options
        result = command("audit", *arguments, "--json", "--out=a", "--overwrite")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return document


def kl_by_hand(engine, source, hf_model):
    chats = [[{"role": "user", "content": text}] for text in BUILT_IN_PROMPTS[:5]]
    common = Engine(source, "bf16").generate(chats, max_tokens=4)
    ours = torch.cat([logprobs for logprobs, _ in engine.evaluate(common)])
    kl = (ours.exp() * (ours - simulation.distributions(hf_model, common))).sum(1).mean()
    return pytest.approx(kl.item(), rel=1e-3)


def run_recommended(command, found):
    """Run an audit's commands, and return the settings that training had."""
    Path("data").mkdir()
    for split in ("train", "test"):
        Path(f"data/{split}.jsonl").write_text('{"question": "1+1?", "answer": "#### 2"}\n')
    for line in found["recommendation"]["commands"]:
        _, *words = shlex.split(line)
        result = command(*words, *(("task.data=data", *SHORT_RUN) if words[0] == "train" else ()))
        assert result.returncode == 0, result.stderr
    return json.loads(Path("runs/train/run.json").read_text())["config"]


def test_the_checkpoint_runs_as_stored_and_the_command_trains_in_its_precision(
    audit, command, nvfp4, source
):
    found = audit(nvfp4, source)
    assert [variant["name"] for variant in found["variants"]] == ["bf16", "nvfp4, as stored"]
    engine, hf_model = Engine(nvfp4, kv_format="fp8"), families.model("qwen3_moe")
    kl = found["variants"][1]["full_kl"]["value"]
    assert kl == kl_by_hand(engine, source, hf_model)
    assert kl != kl_by_hand(Engine(nvfp4), source, hf_model)
    assert found["checkpoint"] == {
        "format": "nvfp4",
        "dialect": "modelopt",
        "activations": ["static"],
        "kv_format": "fp8",
        "source_format": None,
        "changed_weights": [],
        "changed_settings": [],
        "findings": [],
    }
    assert AUDIT_FORMAT.read(Path("a/audit.json")).settings.source == str(source)
    assert f"{nvfp4} against {source}</h1>" in Path("a/report.html").read_text()

    config = run_recommended(command, found)
    assert (config["model"], config["rollout"]["kv_format"]) == (str(source), "fp8")
    trained = Engine(source, config["rollout"]["format"], calibration=folders.PROMPTS)
    layouts = ([(e.scheme, e.activations) for e in each.plan.entries] for each in (trained, engine))
    assert next(layouts) == next(layouts)


@pytest.mark.long
def test_integers_with_fp32_scales_are_audited_as_stored(audit, command, source):
    plan = Engine(source, "int4").plan
    theirs = integer_scheme(4, 32, FP32)
    entries = tuple(replace(e, scheme=e.scheme and theirs) for e in plan.entries)
    checkpoint = folders.convert(source, "theirs", replace(plan, entries=entries))
    found = audit(checkpoint, source)
    assert (found["checkpoint"]["format"], found["checkpoint"]["findings"]) == ("int4", [])
    kl = kl_by_hand(Engine(checkpoint), source, families.model("qwen3_moe"))
    assert found["variants"][1]["full_kl"]["value"] == kl
    assert run_recommended(command, found)["model"] == str(source)


@pytest.mark.long
def test_our_own_conversion_equals_its_format_made_from_the_source(audit, fp8, source):
    found = audit(fp8, source, "--format=fp8")
    _, stored, _, remade = found["variants"]
    assert (stored["router"], remade["name"]) == ("stored", "fp8_block, router kept")
    assert stored["full_kl"] == remade["full_kl"]
    assert "made from the source (1.00×" in " ".join(found["verdict"])
    assert found["recommendation"]["format"] == "fp8_block"
    assert sorted(path.name for path in Path("a").iterdir()) == ["audit.json", "report.html"]


@pytest.mark.long
def test_the_explanation_is_of_the_stored_codes_and_scales(audit, fp8, source):
    """Made from FP8, its codes are not those that quantizing the source would give."""
    twice = folders.convert(fp8, "twice", "nvfp4", **STATIC)
    found = audit(twice, source, "--explain")
    (explanation,) = found["explanations"]
    assert explanation["full_kl"] == pytest.approx(found["variants"][1]["full_kl"], rel=1e-2)


@pytest.mark.exhaustive
def test_a_quantized_source_is_decoded_and_converted_for_training(audit, command, fp8):
    checkpoint = folders.convert(fp8, "from-fp8", "nvfp4")
    found = audit(checkpoint, fp8)
    assert found["checkpoint"]["source_format"] == "fp8_block"
    assert found["checkpoint"]["changed_weights"] == []
    decoded = run_recommended(command, found)["model"]
    hf_model = AutoModelForCausalLM.from_pretrained(decoded, dtype=torch.float32)
    assert found["variants"][1]["full_kl"]["value"] == kl_by_hand(Engine(checkpoint), fp8, hf_model)


@pytest.mark.long
@pytest.mark.parametrize("name", families.SETTINGS)
def test_the_decoded_trainer_is_what_transformers_loads_from_a_conversion(name, tmp_path):
    families.model(name).save_pretrained(tmp_path / "source")
    quantized = folders.convert(tmp_path / "source", tmp_path / "quantized", "mxfp4")
    converted = folders.convert(quantized, tmp_path / "bf16", "bf16")
    ids = torch.tensor([[3, 1, 4, 1, 5, 9]])
    for dtype in (torch.float32, torch.bfloat16):
        ours = trainer._load_decoded(str(quantized), dtype)
        theirs = trainer.trainer_model.load(converted, dtype)
        states = (each.state_dict().items() for each in (ours, theirs))
        assert_close(*({k: v for k, v in s if "vision" not in k} for s in states), rtol=0, atol=0)
        assert_close(ours(ids).logits, theirs(ids).logits)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:.* may not be the source")
def test_another_fine_tune_and_other_settings_are_called_out(audit, fp8, source):
    other = Path(shutil.copytree(source, "other"))
    folders.edit_weights(other, lambda weights: weights["model.norm.weight"].mul_(1.02))
    folders.edit_json(other / "config.json", lambda config: config.update(num_experts_per_tok=1))
    found = audit(fp8, other)
    assert found["checkpoint"]["changed_weights"] == ["model.norm.weight"]
    assert found["checkpoint"]["changed_settings"] == ["num_experts_per_tok"]
    assert found["variants"][1]["changed_expert_sets"]["value"] == 1
    verdict = " ".join(found["verdict"])
    assert "other weights than the checkpoint" in verdict
    assert f"lowroll check {fp8} --against other" in verdict
    assert "only the safe choice" in found["recommendation"]["reason"]
    assert "checkpoint" not in audit(fp8, other, "--format=mxfp8")["recommendation"]["summary"]


@pytest.mark.exhaustive
def test_rollouts_of_a_checkpoint_are_diagnosed_against_its_source(command, nvfp4, source):
    engine = Engine(nvfp4, kv_format="fp8")
    rollouts = engine.generate([[3, 4], [5]], max_tokens=20, ignore_eos=True)
    keys = "prompt_ids", "token_ids"
    records = [
        {k: getattr(r, k) for k in keys} | {"logprobs": r.logprobs.tolist()} for r in rollouts
    ]
    Path("r.json").write_text(json.dumps(records))
    result = command("audit", nvfp4, "--against", source, "--rollouts=r.json", "--json")
    found = json.loads(result.stdout)
    assert (found["format"], found["causes"]) == ("nvfp4", [])
    assert found["gap"] == pytest.approx(found["expected_gap"], rel=1e-3)
    assert found["gap"] > 1e-3


@pytest.mark.long
def test_a_server_that_holds_a_checkpoint_is_diagnosed_against_the_source(command, fp8, source):
    with serving.served(Engine(fp8)) as url:
        result = command("audit", fp8, "--against", source, "--url", url, *QUICK, "--json")
    found = json.loads(result.stdout)
    assert (found["against"], found["format"], found["causes"]) == (str(source), "fp8_block", [])
    assert found["gap"] == pytest.approx(found["expected_gap"], rel=1e-3)


@pytest.mark.long
def test_a_model_that_is_its_own_source_can_get_a_searched_plan(audit, command, saved, monkeypatch):
    def by_prompt(run, common):
        kl = 0.02 if run.variant.router == "stored" else 1e-4
        return common.sum_by_prompt(common.lengths) * kl, np.zeros(5)

    monkeypatch.setattr(VariantRun, "sums_by_prompt", by_prompt)
    fp8 = folders.convert(saved("llama"), "fp8", "fp8_block")
    found = audit(fp8, fp8)
    verbs = [line.split()[1] for line in found["recommendation"]["commands"]]
    assert verbs == ["convert", "plan", "train"]
    assert run_recommended(command, found)["rollout"]["format"] == "a/plan.json"


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error:.* may not be the source")
@pytest.mark.parametrize("name", ["granitemoe", "qwen3_5_moe"])
def test_a_copy_of_a_tied_head_or_a_text_part_has_the_same_source(audit, command, tmp_path, name):
    source = tiny.save(families.model(name), tmp_path / "source")
    loaded = AutoModelForCausalLM.from_pretrained(source)  # of Qwen3.5, the text part
    loaded.config.tie_word_embeddings = False
    loaded.lm_head.weight = torch.nn.Parameter(loaded.lm_head.weight.clone())
    out = folders.convert(tiny.save(loaded, tmp_path / "resaved"), tmp_path / "out", "fp8")
    assert command("check", out, "--against", source).returncode == 0
    direct = folders.convert(source, tmp_path / "direct", "fp8")
    found, expected = (audit(each, source)["variants"][-1]["full_kl"] for each in (out, direct))
    assert found["value"] == expected["value"] > 0


def test_bad_input_is_refused_from_the_configurations_alone(command, saved, fp8, source):
    def error(*arguments):
        result = command("audit", *arguments)
        assert result.returncode == 2
        return " ".join(result.stderr.split())

    def without_weights(folder, name):
        return Path(shutil.copytree(folder, name, ignore=shutil.ignore_patterns("*.safetensors")))

    ours, theirs = without_weights(fp8, "ours"), without_weights(source, "theirs")
    assert "add --against SOURCE. If it" in error(ours)
    (ours / "README.md").write_text("---\nbase_model:\n- org/model\n---\nText")
    assert "card names" not in error(ours)  # as in a copy of the source's card
    assert "card names 'org/model'" in error(shutil.copytree(ours, "Model-FP8"), "--rollouts=r")
    (ours / "README.md").write_text("---\nbase_model: [\n---\n")
    assert "add --against SOURCE. If it" in error(ours)
    assert "theirs is not quantized. Swap the two." in error(theirs, "--against", ours)
    assert "it is a llama model, not qwen3_moe" in error(ours, "--against", saved("llama"))
    assert "audited as it is stored" in error(ours, "--against", theirs, "--kv-format=fp8")
    static = "--format=fp8_tensor", "--activations=static"
    assert "need --calibration FILE" in error(ours, "--against", ours, *static)
    assert "settles the format" in error(ours, "--against", theirs, "--rollouts=r", "--format=fp8")
    folders.edit_json(theirs / "config.json", lambda config: config.update(vocab_size=640))
    assert "its model.embed_tokens.weight is [640," in error(ours, "--against", theirs)
