"""Tests of what a run tells its user, and of what it keeps."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import torch

from lowroll.cli.train_settings import SETTINGS
from lowroll.tasks import gsm8k
from lowroll.train import config_loader, run_folder, trainer

import tiny
from training import read_lines


def test_a_run_says_that_it_resumes_and_that_nothing_is_left(train):
    train("steps=1")
    assert "Resuming" not in train.stderr
    train("task.reward_workers=1")
    assert "Resuming after step 1 of 2, from out/checkpoints/step-000001." in train.stderr
    assert "Warning" not in train.stderr
    Path("prompts.csv").write_text("prompt,gold\nSomething else,1\n")
    train()
    assert "prompts.csv has changed since this run was trained" in train.stderr
    assert "Nothing is left to do: out has reached step 2." in train.stderr


def test_ctrl_c_says_what_is_kept_and_no_record_is_lost(train, command, monkeypatch):
    update = trainer.PolicyTrainer.update

    def interrupted(self, mini_batches, step):
        if step == 2:
            raise KeyboardInterrupt
        return update(self, mini_batches, step)

    monkeypatch.setattr(trainer.PolicyTrainer, "update", interrupted)
    result = command("train", "run.toml", "--out", "out")
    assert result.returncode == 130
    assert "Interrupted. No checkpoint was written yet" in result.stderr
    before = Path("out/metrics.jsonl").read_bytes()
    result = command("train", "run.toml", "--out", "out", "checkpoint.every=1", "seed=1")
    assert "step-000001 is kept, and the metrics up to step 1" in result.stderr
    assert Path("out/earlier/1/metrics.jsonl").read_bytes() == before
    assert json.loads(Path("out/earlier/1/run.json").read_text())["config"]["seed"] == 0


def test_the_records_survive_when_the_checkpoint_is_moved_away(train):
    train("steps=1")
    files = [Path("out/metrics.jsonl"), Path("out/run.json")]
    before = list(map(Path.read_bytes, files))
    shutil.move("out/checkpoints/step-000001", "best")
    assert "checkpoint, of step 1, is gone" in train("optimizer.lr=0.5", fails=True)
    assert list(map(Path.read_bytes, files)) == before


def test_a_damaged_or_later_record_is_refused_by_name(train):
    train("steps=1")
    for name, key, damage in [
        ("run.json", "saved_step", "run.json is not a run's settings"),
        ("checkpoints/step-000001/trainer/state.json", "files", "state.json cannot be read"),
    ]:
        path = Path("out", name)
        document = json.loads(path.read_text())
        path.write_text(json.dumps(document | {"format_version": 3}))
        assert "from a later release" in train(fails=True)
        path.write_text(json.dumps({k: v for k, v in document.items() if k != key}))
        assert damage in train(fails=True)
        path.write_text(json.dumps(document))
    with Path("out/metrics.jsonl").open("a") as file:
        file.write('{"actor/lr": 1}\n')
    assert "metrics.jsonl, line 3 is damaged" in train(fails=True)


@pytest.mark.parametrize("torn", ["", '{"training/global_st', '{"actor/lr": 1}'])
def test_metrics_that_are_not_finite_are_read_and_a_torn_last_line_is_left_out(tmp_path, torn):
    line = '{"training/global_step": 1, "a": null, "b": NaN, "c": -Infinity, "d": 2.0}'
    (tmp_path / "metrics.jsonl").write_text(f"{line}\r\n\n{torn}")
    (row,) = run_folder.read_metrics(tmp_path)
    assert list(map(repr, row.values())) == ["1", "nan", "nan", "-inf", "2.0"]


def test_resuming_names_each_file_that_was_rewritten(train, saved):
    shutil.copytree(saved("granitemoe"), "model")
    train("steps=1", "model=model", "lora.rank=2")
    Path("prompts.csv").write_text("prompt,gold\nSomething else,1\n")
    tiny.save(tiny.model("granitemoe", seed=1), "model")
    Path("rewards.py").touch()
    train("model=model", "lora.rank=2")
    assert "prompts.csv has changed since this run last read it" in train.stderr
    assert "model has changed" in train.stderr
    assert "rewards.py" not in train.stderr


def test_a_run_without_gradients_is_warned_of_once(train):
    train("steps=4", "task.reward=rewards:constant", "eval.every=0")
    assert train.stderr.count("No group has given a gradient since step 1") == 1
    assert "every score was 0.1" in train.stderr
    assert train.stderr.index("Step 3") < train.stderr.index("No group")


def test_an_overlong_row_is_named_or_skipped_and_counted(train):
    with Path("prompts.csv").open("a") as file:
        file.write("long " * 200 + ",8\n")
    refusal = train("eval.limit=2", fails=True)
    assert "prompts.csv, line 9: Prompt 8 of 10 is too long" in refusal
    assert "task.filter_overlong_prompts" in refusal
    rows = train(
        "steps=1", "eval.limit=2", "rollout.prompts=8", "task.filter_overlong_prompts=true"
    )
    assert "Skipped 1 of 10 prompts as too long" in train.stderr
    assert rows[-1]["prompt_length/mean"] == 5
    everything = "task.filter_overlong_prompts=true", "rollout.max_tokens=600"
    assert "No prompt is left" in train(*everything, out="other", fails=True)


def test_the_reward_sees_special_tokens_if_it_is_asked_to(train):
    model = tiny.model("granitemoe", tie_word_embeddings=False)
    with torch.no_grad():
        model.lm_head.weight[: tiny.END] = 0
        model.lm_head.weight[tiny.END :] *= 20
        model.lm_head.weight[tiny.MERGED] = -model.lm_head.weight[tiny.END + 1]
    tiny.save(model, "model")
    Path("tags.py").write_text("def f(prompt, text, answer): return text.count('<|turn|>')")
    overrides = ["steps=1", "model=model", "task.reward=tags.py:f", "eval.every=0"]
    assert train(*overrides)[-1]["critic/score/mean"] == 0
    rows = train(*overrides, "rollout.skip_special_tokens=false", out="tags")
    assert rows[-1]["critic/score/mean"] > 0
    assert not any("<|end|>" in s["text"] for s in read_lines("tags/samples/step-000001.jsonl"))


@pytest.mark.parametrize(
    ("text", "answer", "is_right"),
    [
        ("42 ok...", "42", True),
        ("So, 42, I think, ...", "42", True),
        ("Well...42", "42", True),
        ("It costs $1,000.00.", "1000", True),
        ("#### 1000", "1,000", True),
        ("Pages 40-42", "42", True),
        ("It is -$7.", "-7", True),
        ("It is -42", "42", False),
        ("42, no: 42.5", "42", False),
        ("About .5", "5", False),
        ("...", "42", False),
    ],
)
def test_the_gsm8k_reward_takes_the_last_number(text, answer, is_right):
    assert gsm8k.is_right(text, f"So 6 * 7.\n#### {answer}") == is_right


def test_gsm8k_trains_on_a_right_answer_that_trails_off(command):
    # The model is rigged to emit only the added token.
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["42 ok..."])
    model = tiny.model("llama", vocab_size=len(tokenizer))
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 50
        model.lm_head.weight[-1, 0] = 50
    tokenizer.save_pretrained(tiny.save(model, "model"))
    for split in ("train", "test"):
        Path(f"{split}.jsonl").write_text('{"question": "6 * 7?", "answer": "#### 42"}')
    overrides = ["task.name=gsm8k", "task.data=.", "steps=1", "rollout.max_tokens=1"]
    Path("train.toml").write_text('model = "model"')
    result = command("train", "train.toml", *overrides, "--json")
    assert json.loads(result.stdout)["metrics"]["critic/score/mean"] == 1
    assert read_lines("runs/train/samples/step-000001.jsonl")[0]["text"] == "42 ok..."
    assert not gsm8k.score("42 ok...", "#### 42")["flexible"]


def test_several_files_make_one_task_and_each_is_evaluated(train):
    Path("more.jsonl").write_text('{"prompt": "Hi", "gold": 1, "data_source": "more"}')
    files = "['prompts.csv', 'more.jsonl']"
    both = f"task.prompts={files}", f"task.eval_prompts={files}"
    row = train("steps=1", "rollout.prompts=8", "eval.limit=2", *both)[-1]
    assert {"critic/score/more/mean", "val-core/more/reward/mean@1"} <= row.keys()


def test_the_help_lists_every_setting_with_its_default(command):
    config = config_loader.load_config(None, ["model=m", "task.name=gsm8k"])
    defaults = config.flatten()
    listed = {
        f"{section}.{word}".lstrip(".")
        for section, words in SETTINGS.items()
        for word in words.split()
    }
    assert {word.partition("=")[0] for word in listed} == defaults.keys()
    for key, _, text in (word.partition("=") for word in listed if "=" in word):
        is_text = text[0].isalpha() and text not in ("true", "false")
        value = text if is_text else tomllib.loads(f"value = {text}")["value"]
        assert defaults[key] in (value, [value]), key
    shown = command("train", "--help").stdout.split()
    assert {word for words in SETTINGS.values() for word in words.split()} <= set(shown)
