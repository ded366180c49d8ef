"""`lowroll eval` on GSM8K: its scoring, its stored answers, and its agreement with lm-eval."""

import json
import math
from pathlib import Path

import pytest
import torch

from lowroll import Engine, LowrollError
from lowroll.analysis.evaluation import evaluator
from lowroll.analysis.evaluation.answers import Answer, open_answers
from lowroll.analysis.evaluation.summary import summarize
from lowroll.tasks import gsm8k

import folders
import peers
import serving
import tiny
from outside import installed, run_beside

PHRASES = ["#### 42", "#### 1,000.", " $42.", " 42.0", " -7", " 1000", "Question:", " so "]
GOLD = ["42", "1,000", "-7"]


@pytest.mark.parametrize(
    ("text", "gold", "flexible", "strict"),
    [
        ("#### 42\n" + "Some more prose " * 25, "42", True, True),
        ("#### 42, and then 7", "42", False, True),
        ("#### 7\n#### 42", "42", True, False),
        ("It costs $1,000.", "1000", True, False),
        ("#### 18.0", "18", False, False),
        ("#### -3", "3", False, False),
        ("No idea", "42", False, False),
    ],
)
def test_flexible_takes_the_last_number_and_strict_the_first_marked_one(
    text, gold, flexible, strict
):
    assert gsm8k.score(text, f"2 + 2 = 4\n#### {gold}") == {"flexible": flexible, "strict": strict}


def test_the_real_files_are_read_unchanged_and_each_solution_scores_1(shared):
    folder = shared / "data/gsm8k"
    for split in ("train", "test"):
        lines = (folder / f"{split}.jsonl").read_text().split("\n")[:-1]
        problems = gsm8k.load(split, folder)
        assert list(map(vars, problems)) == list(map(json.loads, lines))
        assert all(all(gsm8k.score(p.answer, p.answer).values()) for p in problems)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("\ud83d #### 4", "line 1: the prompt holds half a character"),
        ("4", "problem 1 needs text, and an answer that ends in '#### N'"),
    ],
    ids=["half a character", "no final number"],
)
def test_a_bad_solution_is_refused(tmp_path, answer, message):
    (tmp_path / "train.jsonl").write_text(json.dumps({"question": "2 + 2?", "answer": answer}))
    with pytest.raises(LowrollError, match=message):
        gsm8k.load("train", tmp_path)


def test_the_difference_is_paired():
    first, second = ([{"strict": bool(x)} for x in each] for each in ([1, 1, 0, 0], [1, 1, 1, 0]))
    summary = summarize(second, first)["strict"]
    assert (summary["value"], summary["stderr"]) == (0.75, 0.25)
    assert summary["difference"] == {"value": 0.25, "stderr": 0.25, "gained": 1, "lost": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A random model that mostly says things like answers, so that many scores are 1."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(PHRASES)
    hf_model = tiny.model(
        "granitemoe",
        vocab_size=len(tokenizer),
        tie_word_embeddings=False,
        max_position_embeddings=1024,
    )
    with torch.no_grad():
        hf_model.lm_head.weight[: tiny.VOCABULARY] *= 0.3
    tiny.save(hf_model, folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for split, count in (("train", 40), ("test", 18)):
        records = (
            {"question": f"{split} {i * 37}?", "answer": f"Thus\n#### {GOLD[i % 3]}"}
            for i in range(count)
        )
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return folder


@pytest.fixture
def evaluate(command, data):
    def results(target, *options):
        result = command("eval", target, "--task", "gsm8k", "--data", data, "--json", *options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["results"]

    return results


def answers(result):
    records = map(json.loads, Path(result["answers"]).read_text().splitlines()[1:])
    return sorted(records, key=lambda record: record["question"])


@pytest.mark.peer
def test_lm_eval_gets_our_texts_and_scores_from_the_server(evaluate, model, data, tmp_path):
    task = {
        "include": str(installed(peers.LM_EVAL) / "lm_eval/tasks/gsm8k/gsm8k.yaml"),
        "task": "ours",
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {s: str(data / f"{s}.jsonl") for s in ("train", "test")}},
    }
    (tmp_path / "ours.yaml").write_text(json.dumps(task))
    with serving.served(Engine(model, "fp8")) as url:
        (remote,) = evaluate(url)
        served = f"model=tiny,base_url={url}/v1/completions,num_concurrent=9"
        run_beside(
            peers.LM_EVAL,
            *("-m", "lm_eval", "run", "--model", "local-completions", "--tasks", "ours"),
            *("--model_args", f"{served},tokenizer_backend=none,tokenized_requests=False"),
            *("--include_path", tmp_path, "--log_samples", "--output_path", tmp_path / "theirs"),
            HF_HOME=str(tmp_path / "home"),
            NO_PROXY="127.0.0.1",
        )
    (ours,) = evaluate(model, "--format", "fp8")
    assert answers(ours) == answers(remote)
    totals = json.loads(next(tmp_path.glob("theirs/*/results*")).read_text())["results"]["ours"]
    samples = list(
        map(json.loads, next(tmp_path.glob("theirs/*/samples*")).read_text().split("\n")[:-1])
    )
    for name, theirs in {"flexible": "flexible-extract", "strict": "strict-match"}.items():
        own = sorted((s for s in samples if s["filter"] == theirs), key=lambda s: s["doc_id"])
        assert [(s["resps"][0][0], s["exact_match"]) for s in own] == [
            (a["text"], a[name]) for a in answers(ours)
        ]
        assert 0 < ours[name]["value"] == totals[f"exact_match,{theirs}"] < 1
        assert math.isclose(ours[name]["stderr"], totals[f"exact_match_stderr,{theirs}"])


def test_int8_inputs_and_head_go_to_the_formats_that_take_them(
    evaluate, command, data, monkeypatch
):
    def record(engine, *arguments, **options):
        linear = next(e for e in engine.plan.entries if "q_proj" in e.name)
        used.append((engine.plan.format, linear.activations))
        return generate(engine, *arguments, **options)

    used = []
    generate = Engine.generate
    monkeypatch.setattr(evaluator.Engine, "generate", record)
    hf_model = tiny.model("llama", max_position_embeddings=1024, **tiny.GROUPED)
    model = tiny.save(hf_model, Path("m"))
    options = "--limit=1", "--max-tokens=1", "--quantize-head"
    formats = [f"--format={format}" for format in ("bf16", "fp8", "int8", "int4")]
    results = evaluate(model, *options, *formats, "--activations=int8") + evaluate(model, *options)
    assert used == [
        ("bf16", "none"),
        ("fp8_block+int8_head", "dynamic"),
        ("int8+int8_head", "dynamic"),
        ("int4+int8_head", "int8"),
        ("bf16+int8_head", "none"),
    ]
    assert [result["format"] for result in results] == [format for format, _ in used]
    refusal = command("eval", model, "--data", data, *formats[:2], "--activations=int8")
    assert "Unknown fp8_block activations 'int8'" in refusal.stderr


def test_a_run_resumes_even_after_half_a_line(evaluate, model, monkeypatch):
    options = "--format", "bf16", "--format", "fp8", "--max-tokens", "8", "--fixed-shots"
    first, second = whole = evaluate(model, *options, "--keep", "experts")
    assert first["strict"]["difference"] is None
    assert second["strict"]["difference"]["value"] == pytest.approx(
        second["strict"]["value"] - first["strict"]["value"]
    )

    path = Path(second["answers"])
    before = answers(second)
    asked = []
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:12])[:-9])
    generate = Engine.generate
    monkeypatch.setattr(
        evaluator.Engine, "generate", lambda e, p, **o: asked.append(len(p)) or generate(e, p, **o)
    )
    assert evaluate(model, *options, "--keep", "experts") == whole
    assert (asked, answers(second)) == ([8], before)
    assert evaluate(model, *options)[1]["answers"] != second["answers"]


def test_any_text_is_read_back_as_it_was_stored(tmp_path):
    text = "\ud800 é\r\n\x00"
    with open_answers(tmp_path, "task", {}) as cache:
        cache.add("prompt", text, {"token_ids": [1, 2]})
    with open_answers(tmp_path, "task", {}) as cache:
        assert cache["prompt"] == Answer(text, [1, 2])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"format_version": 2}', "from a later release"),
        ('{"prompt": "a"}', "line 2 is damaged"),
        ('{"prompt": "a", "text": 1}', "line 2 is damaged"),
        ("[]", "line 2 is damaged"),
    ],
)
def test_a_damaged_or_later_file_of_answers_is_refused(tmp_path, line, message):
    with open_answers(tmp_path, "task", {}) as cache:
        path = cache.path
    path.write_text(f"{path.read_text()}{line}\n")
    with pytest.raises(LowrollError, match=message), open_answers(tmp_path, "task", {}):
        pass


def test_answers_of_other_weights_are_never_reused(evaluate, model):
    engine = Engine(model)
    with serving.served(engine) as url:
        (before,) = evaluate(url, "--max-tokens", "2")
        engine.sync(folders.tensors(model))
        (after,) = evaluate(url, "--max-tokens", "2")
    assert before["answers"] != after["answers"]


def test_fixed_shots_are_served_by_the_prefix_cache(evaluate, model):
    shares = []
    for options in ([], ["--fixed-shots"]):
        with serving.served(engine := Engine(model)) as url:
            evaluate(url, "--max-tokens", "1", *options)
        shares.append(engine.stats.cached_tokens / engine.stats.computed_tokens)
    assert shares[0] < 0.1 < 2 < shares[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--task", "mmlu"], "Unknown task 'mmlu'"),
        (["--data", "nowhere"], "Found no test.jsonl in nowhere"),
        (["--format", "bf16", "--format", "mxfp4"], "not a multiple of 32"),
        (["--kv-format", "fp32"], "apply to quantized formats"),
    ],
)
def test_bad_input_is_refused_before_any_question(command, model, data, tmp_path, options, message):
    result = command("eval", model, "--data", data, *options)
    assert (result.returncode, message in result.stderr) == (2, True)
    assert not (tmp_path / "lowroll-eval").exists()
