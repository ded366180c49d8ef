"""The settings of a training run. docs/training.md explains each.

pydantic checks each value by its annotation, and then a section's `model_post_init` checks the
values against each other.
"""

from lowroll.train.config.loss import GrpoConfig, MismatchConfig
from lowroll.train.config.run import Config, OptimizerConfig
from lowroll.train.config.sampling import EPISODE_DEFAULTS, STORED, TaskConfig
from lowroll.train.config.section import ConfigSection
