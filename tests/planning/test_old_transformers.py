"""Planning on the transformers that verl pins."""

import json

import pytest
from peer_programs.plan_types import plans

import lowroll
from lowroll import LowrollError
from lowroll.planning import old_transformers

from outside import PEER_PROGRAMS, run_beside
from peers import VERL


@pytest.mark.peer
def test_each_type_that_is_planned_there_has_its_plan_of_the_newest_release(tmp_path):
    output = run_beside(VERL, PEER_PROGRAMS / "plan_types.py", tmp_path)
    old = json.loads(output.rpartition("RESULT ")[2])
    new = json.loads(json.dumps(plans(tmp_path)))
    assert [model_type for model_type in new if old[model_type] != new[model_type]] == []
    assert {e["dtype"] for e in old["deepseek_v3"]["entries"] if "ROUTER" in e["role"]} == {
        "float32"
    }


@pytest.mark.parametrize(
    ("version", "model_type", "message"),
    [
        ("5.9.0", "granitemoe", "needs transformers 5.19 or later, as its plan on 5.9.0 may"),
        ("5.8.1", "qwen3_moe", "needs transformers 5.9 or later, not 5.8.1"),
    ],
)
def test_any_other_is_refused(saved, monkeypatch, version, model_type, message):
    folder = saved(model_type)
    monkeypatch.setattr(old_transformers.transformers, "__version__", version)
    with pytest.raises(LowrollError, match=message):
        lowroll.plan(folder)
