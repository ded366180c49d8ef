"""The planner, which makes from a model's configuration the plan that all else follows."""

from lowroll.planning.blocks import MoeBlock, expert_stacks, moe_blocks, requirements_of
from lowroll.planning.families import Family, family_of, known_family
from lowroll.planning.hf_models import Model, fetch, meta_model, read_config, unwrap_model
from lowroll.planning.plan_file import Format, PrecisionMap, resolve_format
from lowroll.planning.planner import make_plan
from lowroll.planning.plans import CheckpointTensor, Entry, Plan, Role
from lowroll.planning.precision import Precision, needs_calibration
