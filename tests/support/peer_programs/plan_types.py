"""Write a small configuration of each type that old releases plan, and print their plans.

python plan_types.py FOLDER
"""

import json
import sys
from pathlib import Path

from transformers import AutoConfig

import lowroll
from lowroll.planning import old_transformers
from lowroll.planning.plan_document import to_document

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def plans(folder):
    return {
        model_type: to_document(lowroll.plan(Path(folder, model_type)))
        for model_type in old_transformers.MODEL_TYPES
    }


def write_config(model_type, folder):
    """Write a type's default configuration, with few experts so that it is quick to plan."""
    AutoConfig.for_model(model_type).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    if model_type.startswith("gemma4"):
        text |= {"enable_moe_block": True, "top_k_experts": 2, "moe_intermediate_size": 128}
    text |= {key: 16 for key in _EXPERT_COUNTS if key in text}
    text |= {key: 2 for key in ("num_experts_per_tok",) if key in text}
    (folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    for model_type in old_transformers.MODEL_TYPES:
        write_config(model_type, Path(sys.argv[1], model_type))
    print("RESULT", json.dumps(plans(sys.argv[1])))
