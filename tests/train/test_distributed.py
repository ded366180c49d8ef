"""Tests of training on several ranks with FSDP2, and on Ray."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import lora
import psutil
import pytest
import tool_user
import torch

from lowroll import Engine, LowrollError
from lowroll.train import run_folder
from lowroll.train.ray import driver
from lowroll.utils import runs

import families
import folders
import tiny
from checks import same_rollouts
from serving import eventually

pytestmark = pytest.mark.exhaustive

# Some groups get equal rewards, so the ranks have unequal work.
REWARD = """
def long(prompt, text, answer):
    return len(text.encode()) * (prompt[0] != "1")
"""


@pytest.fixture
def train(command, saved):
    """A function that trains in this process, or under torchrun, and returns the metrics."""
    Path("rewards.py").write_text(REWARD)
    Path("run.toml").write_text(f"""
        model = '{saved("granitemoe")}'
        steps = 1
        task = {{name = "arithmetic", largest = 20, reward = "rewards.py:long"}}
        rollout = {{prompts = 5, n = 3, max_tokens = 6}}
        optimizer = {{lr = 1e-4, dtype = "float32", micro_batch_tokens = 40}}
        eval = {{every = 1, limit = 3}}
    """)

    def run(out, *overrides, ranks=None):
        arguments = "train", "run.toml", "--out", out, *overrides
        if ranks:
            torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone"
            options = "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            result = subprocess.run(
                [*torchrun, *options, "-m", "lowroll", *arguments],
                env=os.environ | {"GLOO_SOCKET_IFNAME": loopback},
                capture_output=True,
                text=True,
            )
        else:
            result = command(*arguments)
        assert result.returncode == 0, result.stderr
        assert result.stdout.count("Trained for") == 1
        return run_folder.read_metrics(Path(out))

    return run


def first_moments(run):
    """Join every rank's rows of Adam's first moments, stored as `mean.NAME@ROW`, in one vector."""
    tensors = folders.tensors(runs.latest(Path(run)) / "trainer")

    def position(key):
        name, _, first_row = key.partition("@")
        return name, int(first_row or 0)

    keys = sorted((key for key in tensors if key.startswith("mean.")), key=position)
    return torch.cat([tensors[key].flatten().float() for key in keys])


def assert_alike(first, second, tolerance):
    """Compare two runs' metrics, and their first moments, which sum the gradients so far."""
    histories = (run_folder.read_metrics(Path(run)) for run in (first, second))
    for ours, theirs in zip(*histories, strict=True):
        assert ours.keys() == theirs.keys()
        for name in ours:
            if name.startswith(("actor/", "critic/", "val-core/")):
                expected = pytest.approx(theirs[name], rel=tolerance, abs=tolerance / 10)
                assert ours[name] == expected, name
    ours, theirs = first_moments(first), first_moments(second)
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_two_ranks_match_one_and_a_run_resumes_on_another_world_size(train):
    settings = "mismatch.handling=['tis', 'replay']", "grpo.mini_batches=2", "grpo.kl_coef=0.1"
    rows = train("one", *settings)
    assert 0 < rows[1]["train/useful_groups"] < 1
    train("two", *settings, ranks=2)
    assert_alike("two", "one", 1e-4)
    ours, theirs = (folders.tensors(Path(run, "checkpoints/step-000001")) for run in ("two", "one"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)

    # From the same checkpoint, so that both sample from the same codes.
    shutil.copytree("two", "resumed")
    train("two", *settings, "steps=2")
    train("resumed", *settings, "steps=2", ranks=3)
    assert_alike("resumed", "two", 1e-4)


@pytest.mark.parametrize(
    "more",
    [
        (),
        pytest.param(("lora.rank=4",), marks=pytest.mark.long),
        pytest.param(("optimizer.dtype=bfloat16", "--ray", "local"), marks=pytest.mark.long),
    ],
    ids=str,
)
def test_two_exact_ranks_have_no_mismatch_and_match_one(train, more):
    settings = "mismatch.handling=exact", "grpo.mini_batches=2", "grpo.kl_coef=0.1", *more
    run = partial(train, "two", *settings, "steps=3")
    rows = run("cluster.ranks=2") if "--ray" in more else run(ranks=2)
    assert [row["training/rollout_probs_diff_max"] for row in rows[1:]] == [0, 0, 0]
    assert all(row["actor/grad_norm"] > 0 for row in rows[1:])
    if "--ray" not in more:  # later steps may sample from codes that have rounded otherwise
        train("first", *settings, "grpo.mini_batches=1", ranks=2)
        train("one", *settings, "grpo.mini_batches=1")
        assert_alike("first", "one", 1e-4)


@pytest.mark.long
def test_ranks_and_replicas_center_their_scores_as_one_process_does(train):
    settings = "mismatch.handling=score_centering", "mismatch.top_logprobs=16", "rollout.top_p=0.9"
    train("one", *settings)
    train("ray", *settings, "--ray", "local", "cluster.ranks=2", "cluster.replicas=2")
    assert_alike("ray", "one", 1e-4)


def test_a_bf16_model_with_fp32_routers_is_sharded(train):
    tiny.save(families.model("deepseek_v3"), "deepseek")
    settings = "model=deepseek", "optimizer.dtype=bfloat16", "eval.every=0"
    train("one", *settings)
    train("two", *settings, ranks=2)
    assert_alike("two", "one", 0.1)


def test_ray_with_two_ranks_and_two_replicas_trains_as_one_process_does(train):
    settings = "lora.rank=4", "grpo.kl_coef=0.1"
    train("one", *settings)
    train("ray", *settings, "--ray", "local", "cluster.ranks=2", "cluster.replicas=2")
    assert_alike("ray", "one", 1e-4)
    assert Path("ray/checkpoints/step-000001/adapter/adapter_model.safetensors").is_file()


@pytest.mark.long
def test_ranks_and_replicas_play_the_episodes_of_one_process(train):
    Path("agent.py").write_text(tool_user.CODE)
    Path("rows.jsonl").write_text("".join(f'{{"prompt": "Q", "start": {n}}}\n' for n in range(5)))
    settings = (
        f"model={tool_user.save(Path('tool_user').resolve())}",
        "task={prompts = 'rows.jsonl', environment_factory = 'agent.py:Counter'}",
        *("task.reward=agent.py:doubled", "rollout.max_turns=3", "samples=15"),
    )
    train("one", *settings)
    train("ranks", *settings, ranks=2)
    train("ray", *settings, "--ray", "local", "cluster.replicas=2")
    for run in ("ranks", "ray"):
        assert_alike(run, "one", 1e-4)
        logs = (Path(name, "samples/step-000001.jsonl").read_text() for name in (run, "one"))
        assert len(set(logs)) == 1


@pytest.mark.long
def test_ranks_and_replicas_with_unmerged_adapters_train_as_one_process_does(train):
    settings = "lora.rank=4", "lora.merge=false", "steps=2", "grpo.mini_batches=2"
    train("one", *settings)
    rows = train("ray", *settings, "--ray", "local", "cluster.ranks=2", "cluster.replicas=2")
    assert [row["training/rollout_probs_diff_max"] for row in rows[1:]] == [0, 0]
    assert_alike("ray", "one", 1e-4)


def test_unmerged_adapters_resume_on_ranks_that_each_have_an_engine(train):
    settings = "lora.rank=4", "lora.merge=false"
    train("one", *settings, "steps=2")
    train("two", *settings)
    rows = train("two", *settings, "steps=2", ranks=2)
    assert rows[-1]["training/rollout_probs_diff_max"] == 0
    assert_alike("two", "one", 1e-4)


def test_two_replicas_give_the_bits_of_one_even_if_one_is_killed_while_it_samples(saved):
    build = partial(Engine, saved("granitemoe"), "fp8")
    policy = tiny.model("granitemoe", seed=1)
    prompts = [[1 + i, 2, 3] for i in range(5)]
    settings = {"n": 4, "max_tokens": 400, "ignore_eos": True}
    engine = build()
    engine.sync(policy)
    adapters = [lora.trained(engine, seed) for seed in (0, 1)]
    engine.sync(adapters[1])
    expected = engine.generate(prompts, **settings)
    with driver.private_cluster(cpus=2):
        from lowroll.train.ray.replicas import Replicas, ray_get

        replicas = Replicas(2, build, {"num_cpus": 1})
        assert [replicas.sync(each) for each in (policy, *adapters)] == [1, 2, 3]
        with pytest.raises(LowrollError, match="another model"):  # which no restart may replay
            replicas.sync(lora.trained(build()))
        assert same_rollouts(replicas.generate(prompts, **settings), expected)

        # A call that comes second ends first, so they share the replica's batch.
        with ThreadPoolExecutor(1) as thread:
            slow = thread.submit(replicas.generate, prompts[:1], **settings | {"n": 64})
            actor = replicas._members[0].actor
            eventually(lambda: not ray_get(actor.__ray_call__.remote(lambda a: a._core.is_idle)))
            replicas.generate(prompts[:1], max_tokens=1)
            assert not ray_get(actor.__ray_call__.remote(lambda a: a._core.is_idle))
            assert same_rollouts(slow.result()[:4], expected[:4])
        assert (replicas.max_model_len, replicas.max_open_episodes) == (512, None)

        victim = psutil.Process(
            ray_get(replicas._members[1].actor.__ray_call__.remote(lambda _: os.getpid()))
        )
        idle = victim.cpu_times().user
        seen = []

        def kill():
            eventually(lambda: victim.cpu_times().user > idle + 0.1)
            victim.send_signal(signal.SIGKILL)

        threading.Thread(target=kill).start()
        with pytest.warns(UserWarning, match="replica died"):
            again = replicas.generate(prompts, **settings, finished=lambda i, _: seen.append(i))
    assert same_rollouts(again, expected)
    assert sorted(seen) == list(range(20))
    assert {rollout.version for rollout in again} == {3}
