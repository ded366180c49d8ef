"""Reading a plan file and a plan document that are edited or damaged."""

import json

import pytest

from lowroll import LowrollError
from lowroll.planning import Precision, PrecisionMap, make_plan, meta_model, plan_file
from lowroll.planning.plan_document import from_document, to_document

import moe_types


@pytest.fixture(scope="module")
def plan():
    return make_plan(meta_model(moe_types.config("mixtral")), Precision("fp8_block"))


def test_a_plan_file_may_hold_whatever_is_not_read(plan, tmp_path):
    path = tmp_path / "plan.json"
    plan_file.save(plan, "the/model", path)
    document = json.loads(path.read_text()) | {"model": None, "note": "edited"}
    document["tensors"]["model.layers.0.mlp.gate.weight"] |= {"activations": 7, "note": "kept"}
    path.write_text(json.dumps(document))
    assert plan_file.resolve_format(path).tensors == PrecisionMap.of(plan).tensors


def test_a_plan_file_is_refused_with_the_key_that_it_lacks(plan, tmp_path):
    path = tmp_path / "plan.json"
    plan_file.save(plan, "the/model", path)
    path.write_text(path.read_text().replace('"shape"', '"size"', 1))
    with pytest.raises(LowrollError, match=r"is not a plan .* lacks '.*q_proj\.weight\.shape'"):
        plan_file.resolve_format(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"role": "ORACLE"}, "The plan is damaged: 'ORACLE'"),
        ({"dtype": "float7"}, "The plan is damaged: 'float7'"),
        ({"scheme": {"element": "E4M3"}}, "The plan is damaged"),
        ({"shape": None}, r"The plan is not as lowroll writes it: entries\.0\.shape"),
    ],
)
def test_a_damaged_plan_document_is_refused(plan, change, message):
    document = json.loads(json.dumps(to_document(plan)))
    assert from_document(document) == plan
    document["entries"][0] |= change
    with pytest.raises(LowrollError, match=message):
        from_document(document)


def test_a_plan_document_from_a_later_release_is_refused(plan):
    with pytest.raises(LowrollError, match="format version 2"):
        from_document(to_document(plan) | {"format_version": 2})
