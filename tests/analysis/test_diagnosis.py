"""`lowroll audit --rollouts`: each cause is planted in a file, and a clean file raises none."""

import json
from pathlib import Path

import pytest
import torch

from lowroll import Engine, LowrollError
from lowroll.tasks.readers.rollouts import read_rollouts

import tiny
from turns import joined_turns

PROMPTS = [[3 * n, 3 * n + 1, 7] for n in range(12)]


def peaked_model(noise=0.0):
    """Build a model about as sharp in its distributions as a real one, and as steady under FP8."""
    hf_model = tiny.model("qwen3_moe")
    hf_model.model.embed_tokens.weight.data.mul_(4)
    hf_model.lm_head.weight.data.mul_(4)
    for name, parameter in hf_model.model.layers.named_parameters():
        parameter.data.mul_(0.1 if "o_proj" in name or "down_proj" in name else 1)
        parameter.data.add_(torch.randn_like(parameter) * parameter.std() * noise)
    return hf_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(peaked_model(), tmp_path_factory.mktemp("peaked"))


def sample(model, format="fp8", **settings):
    """Return an engine, and its rollouts as the records of a file."""
    engine = Engine(model, format)
    rollouts = engine.generate(PROMPTS, max_tokens=30, ignore_eos=True, **settings)
    return engine, [
        {"prompt_ids": r.prompt_ids, "token_ids": r.token_ids, "logprobs": r.logprobs.tolist()}
        for r in rollouts
    ]


def with_raw_logprobs(engine, records):
    """Replace the records' logprobs with those before temperature and truncation."""
    rollouts = read_rollouts(write_rollouts(records), tiny.VOCABULARY, {})
    pairs = zip(records, engine.evaluate(rollouts), strict=True)
    return [r | {"logprobs": rows[range(30), r["token_ids"]].tolist()} for r, (rows, _) in pairs]


def write_rollouts(records):
    Path("rollouts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return Path("rollouts.jsonl")


@pytest.fixture
def causes(command, model):
    """A function that audits some rollouts, and returns the causes that were found."""

    def diagnose(records, *options):
        result = command("audit", model, "--rollouts", write_rollouts(records), "--json", *options)
        assert result.returncode == 0, result.stderr
        return [
            f"{each['name']}: {each['message']}" for each in json.loads(result.stdout)["causes"]
        ]

    return diagnose


@pytest.fixture
def read(tmp_path, monkeypatch):
    """A function that writes some records to a file, and reads it for a vocabulary of 9."""
    monkeypatch.chdir(tmp_path)
    return lambda *records: read_rollouts(write_rollouts(records), 9, {})


def assert_only(found, *words):
    assert len(found) == 1, found
    assert all(word in found[0] for word in words), found


def test_clean_files_raise_nothing(causes, model, command):
    assert causes(sample(model)[1]) == []
    assert causes(sample(model, "bf16", temperature=0.7)[1], "--temperature", 0.7) == []
    assert causes(sample(model, temperature=0)[1], "--temperature", 0) == []
    ours = command("generate", model, "Hi", "-n", 8, "--top-p", 0.8, "--temperature", 0.9, "--json")
    Path("ours.json").write_text(ours.stdout)
    assert "None of the usual faults" in command("audit", model, "--rollouts", "ours.json").stdout


def test_logprobs_at_another_temperature_are_named(causes, model):
    records = with_raw_logprobs(*sample(model, temperature=0.6))
    assert_only(causes(records, "--temperature", 0.6), "temperature:", "taken before")
    assert_only(causes(sample(model, temperature=0.6)[1]), "temperature:", "about 0.6")


def test_truncated_sampling_is_named(causes, model):
    assert_only(causes(sample(model, "bf16", top_k=5)[1]), "truncation:", "top-k 5")
    records = with_raw_logprobs(*sample(model, "bf16", top_p=0.8))
    assert_only(causes(records, "--top-p", 0.8), "truncation:", "taken before")
    assert_only(causes(records), "truncation:", "Only 0 tokens")


@pytest.mark.parametrize(("step", "word"), [(1, "before"), (-1, "after")])
def test_logprobs_shifted_by_one_token_are_named(causes, model, step, word):
    records = [
        r | {"logprobs": torch.tensor(r["logprobs"]).roll(step).tolist()} for r in sample(model)[1]
    ]
    assert_only(causes(records), "shift:", f"token {word}")


def test_an_engine_with_other_weights_is_named(causes):
    assert_only(causes(sample(peaked_model(noise=0.3))[1]), "weights:", "fp8_block explains")


def test_other_engines_names_and_layouts_read_alike(tmp_path):
    ours = {"prompt_ids": [1], "token_ids": [2, 3], "logprobs": [-0.5, -1], "temperature": 0.5}
    vllm = {
        "prompt_token_ids": [1],
        "token_ids": [2, 3],
        "logprobs": {"token_logprobs": [-0.5, -1]},
    }
    sglang = {"input_ids": [1], "output_ids": [2, 3], "output_token_logprobs": [[-0.5, 2], [-1, 3]]}
    for document, given in [
        (ours, {}),
        ([vllm | {"top_k": -1}], {"temperature": 0.5}),
        ({"sampling": {"temperature": 0.5}, "rollouts": [sglang]}, {"temperature": None}),
    ]:
        (path := tmp_path / "r.json").write_text(
            json.dumps(document, indent=1), encoding="utf-8-sig"
        )
        (rollout,) = read_rollouts(path, 9, given)
        assert (rollout.fed_ids, rollout.logprobs.tolist()) == ([1, 2], [-0.5, -1])
        assert rollout.sampling.distribution == (0.5, 0, 1)
    for change, message in [
        ({"logprobs": [-1]}, "2 sampled tokens and 1 logprobs"),
        ({"logprobs": [-1, None]}, "Logprob 1 is None"),
        ({"logprobs": [-1, 0.6]}, "at most 0"),
        ({"token_ids": [2, 30]}, "holds 30"),
        ({"prompt_ids": None}, "no prompt_ids"),
    ]:
        path.write_text(f"{json.dumps(ours)}\n{json.dumps(ours | change)}")
        with pytest.raises(LowrollError, match=f"line 2: .*{message}"):
            read_rollouts(path, 9, {})


def test_one_token_or_a_few_settle_nothing(causes, model, command):
    records = sample(model)[1][:4]
    few = [records[0] | {key: records[0][key][:8] for key in ("token_ids", "logprobs")}]
    shown = command("audit", model, "--rollouts", write_rollouts(few)).stdout
    assert "Too few tokens to rule them out: it would take about 100." in shown
    records[0]["logprobs"][5] = -40
    assert causes(records) == []


def test_a_kl_that_overflows_is_not_shown_as_zero(model, command):
    records = sample(model)[1][:1]
    records[0]["logprobs"][5] = -1000
    assert (
        "k3_kl not finite" in command("audit", model, "--rollouts", write_rollouts(records)).stdout
    )


def test_only_the_sampled_tokens_of_episodes_are_audited(causes, model, command):
    engine = Engine(model, "fp8")
    settings = {"max_tokens": 6, "min_tokens": 3, "stop_token_ids": range(0, 200, 2)}
    episodes = [joined_turns(engine, p, [[9] * 8, [4, 5]], **settings)[0] for p in PROMPTS]
    records = [
        {"prompt_ids": e.prompt_ids, "token_ids": e.token_ids, "logprobs": e.logprobs.tolist()}
        | {"mask": e.mask.tolist(), "min_tokens": 3, "suppressed_ids": e.suppressed_ids}
        for e in episodes
    ]
    result = command("audit", model, "--rollouts", write_rollouts(records), "--json")
    found = json.loads(result.stdout)
    assert (found["causes"], found["tokens"]) == ([], sum(int(e.mask.sum()) for e in episodes))
    assert found["gap"] == pytest.approx(found["expected_gap"], rel=1e-3)
    late = [r | {"logprobs": [0, *r["logprobs"][:-1]]} for r in records]
    assert_only(causes(late), "shift:", "token before")


EPISODE = {"prompt_ids": [1, 2], "token_ids": [3, 4, 5, 6], "logprobs": [-0.5, 0, 0, -1]}
EPISODE |= {"mask": [True, False, False, True]}
TRACE = {
    "nodes": [
        {"parent": None, "token_ids": [1], "mask": [False]},
        {"parent": 0, "token_ids": [2, 3], "mask": [False, True], "logprobs": [-0.5]},
        {"parent": 1, "token_ids": [8], "mask": [True], "logprobs": [-9]},
        {"parent": 1, "token_ids": [4], "mask": [False]},
        {"parent": 3, "token_ids": [5, 6], "mask": [False, True], "logprobs": [-1]},
    ]
}
EPISODES = {
    "lowroll": EPISODE,
    "keys that mean something else": EPISODE | {"traces": [], "nodes": 2, "response_length": 1},
    "a mask over the prompt too": EPISODE | {"mask": [0, 0, 1, 0, 0, 1]},
    "logprobs of sampled tokens alone": EPISODE | {"logprobs": [-0.5, -1]},
    "verl": {"prompt_ids": [1, 2], "response_ids": [3, 4, 5, 6], "response_mask": [1, 0, 0, 1]}
    | {"response_logprobs": [-0.5, 0.0, 0.0, -1.0]},
    "TRL's rollout_func": {"prompt_ids": [1, 2], "completion_ids": [3, 4, 5, 6]}
    | {"env_mask": [1, 0, 0, 1], "logprobs": [-0.5, None, float("nan"), -1]},
    "TRL's padded batch": {"prompt_ids": [0, 1, 2], "prompt_mask": [0, 1, 1]}
    | {"completion_ids": [3, 4, 5, 6, -100], "completion_mask": [1, 1, 1, 1, 0]}
    | {"tool_mask": [1.0, 0.0, 0.0, 1.0, 1.0], "logprobs": [-0.5, 0, 0, -1, 0]},
    "slime": {"tokens": [1, 2, 3, 4, 5, 6], "response_length": 4, "loss_mask": [1, 0, 0, 1]}
    | {"rollout_log_probs": [-0.5, 0, 0, -1]},
    "prime-rl": {"prompt_ids": [1, 2], "prompt_mask": [0, 0], "completion_ids": [3, 4, 5, 6]}
    | {"completion_mask": [1, 0, 0, 1], "completion_logprobs": [-0.5, 0, 0, -1]},
    "a trace of verifiers": TRACE,
    "an episode of verifiers": {"traces": [TRACE]},
}


@pytest.mark.parametrize("record", EPISODES.values(), ids=EPISODES)
def test_every_trainers_mask_reads_alike(read, record):
    (rollout,) = read(record)
    found = {key: torch.as_tensor(getattr(rollout, key)).tolist() for key in EPISODE}
    assert found == EPISODE


def test_a_rollout_that_its_mask_hides_is_left_out_with_a_warning(read):
    hidden = EPISODE | {"mask": [0] * 4}
    with pytest.warns(UserWarning, match="every token of 1 of the 2 rollouts"):
        assert len(read(hidden, EPISODE)) == 1
    with pytest.raises(LowrollError, match="hide every token"):
        read(hidden)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (EPISODE | {"mask": [1, 0, 1]}, "4 tokens and a mask of 3"),
        (EPISODE | {"loss_mask": [1, 0.5, 0, 1]}, "loss_mask must be a list of ones and zeros"),
        (EPISODE | {"logprobs": [-1] * 3}, "2 sampled tokens among 4, and 3 logprobs"),
        (EPISODE | {"logprobs": [-1, 0, 0, None]}, "Logprob 3 is None"),
        (EPISODE | {"token_ids": [3, 40, 5, 6]}, "holds 40"),
        (EPISODE | {"suppressed_ids": [2]}, "min_tokens, beside suppressed_ids"),
        (EPISODES["slime"] | {"response_length": 7}, "response_length"),
        ({"nodes": [{"parent": 0, "token_ids": [1]}]}, "not an earlier node"),
        ({"nodes": [{"token_ids": 3}]}, "nodes.0.token_ids"),
        ({"nodes": [{"message": {}}]}, "token client"),
    ],
)
def test_an_episode_that_does_not_add_up_is_refused(read, record, message):
    with pytest.raises(LowrollError, match=f"line 2: .*{message}"):
        read(EPISODE, record)
