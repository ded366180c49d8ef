"""The KV cache of a run on a GPU of a stated size."""

from types import SimpleNamespace

import pytest
import torch

import lowroll
from lowroll.train import config_loader
from lowroll.train import memory as run_memory
from lowroll.utils import memory

MIB = 2**20


def test_the_cache_shrinks_to_leave_the_trainer_room_and_is_counted(saved, tmp_path, monkeypatch):
    def tokens_with(free):
        monkeypatch.setattr(memory, "available_on", lambda device: free)
        return run_memory.kv_cache_tokens(config, task, plan, 1)

    (tmp_path / "run.toml").write_text(f"""
        model = '{saved("granitemoe")}'
        task.name = "arithmetic"
        rollout = {{prompts = 16, n = 8, max_tokens = 8000}}
    """)
    config = config_loader.load_config(tmp_path / "run.toml")
    task = SimpleNamespace(problems=[SimpleNamespace(ids=[1] * 100)], held_out=[], max_length=None)
    plan = lowroll.plan(config.model, "fp8_block")
    wanted = 17 * 100 + 128 * 8032
    assert tokens_with(MIB) == wanted  # on the CPU, pages take memory only once they are used

    gpu = torch.device("meta")
    monkeypatch.setattr(run_memory, "resolve_device", lambda name: gpu)
    budget = run_memory._engine_budget(config, plan, gpu)
    taken = run_memory._peak_bytes(config, plan, 1) + budget.reserve_bytes
    assert tokens_with(taken + 1024 * MIB) == wanted
    assert tokens_with(taken + 2000 * budget.page_bytes) == 16_000
    assert tokens_with(taken + 509 * budget.page_bytes) == 8132
    with pytest.raises(lowroll.LowrollError, match=r"training .* or rollout\.max_tokens"):
        tokens_with(taken + 508 * budget.page_bytes)
    task.max_length = 20_000  # which an episode may reach, however small the cache is
    assert tokens_with(taken + 2000 * budget.page_bytes) == 20_032
