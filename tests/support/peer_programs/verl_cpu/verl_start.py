"""Build verl's trainer for each of some command lines, and print how far that came.

python verl_start.py JSON_OF_OVERRIDES_BY_NAME

No server is started. SGLang is not installed here, so a module with its version stands in.
"""

import json
import sys
import types

import hydra
from omegaconf import OmegaConf
from verl.trainer.ppo.v1 import get_trainer_cls

from lowroll import LowrollError

sys.modules["sglang"] = types.SimpleNamespace(__version__="0.5.12")


def start(overrides):
    config = hydra.compose("ppo_trainer", overrides)
    OmegaConf.resolve(config)
    try:
        get_trainer_cls(config.trainer.v1.trainer_mode)(config=config)
    except LowrollError as error:
        return {"error": str(error)}
    return OmegaConf.to_container(config.actor_rollout_ref.rollout)


with hydra.initialize_config_module("verl.trainer.config", version_base=None):
    results = {name: start(overrides) for name, overrides in json.loads(sys.argv[1]).items()}
print("RESULT", json.dumps(results))
