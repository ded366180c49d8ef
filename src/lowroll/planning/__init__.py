"""From a model's configuration to the one plan that everything else follows."""

from lowroll.planning.blocks import Block, moe_blocks, needs_of
from lowroll.planning.choices import Choices, Format, resolved
from lowroll.planning.families import Family, family_of
from lowroll.planning.planner import plan_skeleton
from lowroll.planning.plans import Entry, Piece, Plan, Role
from lowroll.planning.source import Model, fetch, read_config, skeleton, unwrapped

__all__ = [
    "Block",
    "Choices",
    "Entry",
    "Family",
    "Format",
    "Model",
    "Piece",
    "Plan",
    "Role",
    "family_of",
    "fetch",
    "moe_blocks",
    "needs_of",
    "plan_skeleton",
    "read_config",
    "resolved",
    "skeleton",
    "unwrapped",
]
