"""The families that are left to servers, on their published configurations."""

import json
import shlex

import pytest

from lowroll import Engine, LowrollError

PUBLISHED = {
    "deepseek_v32": "deepseek-ai--DeepSeek-V3.2",
    "deepseek_v4": "deepseek-ai--DeepSeek-V4-Flash",
    "glm_moe_dsa": "zai-org--GLM-5-FP8",
    "kimi_k25": "moonshotai--Kimi-K2.5",
}


@pytest.mark.parametrize("model_type", PUBLISHED)
def test_the_engine_refuses_by_name_and_gives_the_command(shared, model_type):
    folder = shared / "configs" / PUBLISHED[model_type]
    with pytest.raises(LowrollError, match=f"does not run {model_type} models") as refusal:
        Engine(folder)
    assert f"`vllm serve {shlex.quote(str(folder))} " in str(refusal.value)


def sigmoid(top_k, num_groups, topk_groups, scale):
    groups = {"num_groups": num_groups, "topk_groups": topk_groups, "scale": scale}
    return {
        "top_k": top_k,
        "scoring": "sigmoid",
        "renormalize": True,
        "bias_space": "score",
    } | groups


V4 = sigmoid(6, 0, 0, 1.5) | {"scoring": "sqrtsoftplus"}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model_type", "blocks"),
    [
        ("deepseek_v32", [(sigmoid(8, 8, 4, 2.5), "DeepSeekV3", None)]),
        ("glm_moe_dsa", [(sigmoid(8, 1, 1, 2.5), "DeepSeekV3", None)]),
        ("kimi_k25", [(sigmoid(8, 1, 1, 2.827), "DeepSeekV3", None)]),
        (
            "deepseek_v4",
            [(V4 | {"bias_space": None}, "Unspecified", True), (V4, "Unspecified", None)],
        ),
    ],
)
def test_the_routing_verdict_is_for_vllm(shared, command, model_type, blocks):
    result = command("backends", shared / "configs" / PUBLISHED[model_type], "--json")
    assert result.returncode == 0, result.stderr
    document = json.loads(result.stdout)
    assert [(b["routing"], b["method"], b.get("by_token_id")) for b in document["blocks"]] == blocks
    assert document["auto"] is None
    assert all(model_type in verdict["reasons"][0] for verdict in document["backends"])
    assert document["target"]["reasons"] == []
    assert bool(document["target"]["routing_reasons"]) == (model_type == "deepseek_v4")
