"""Rollouts of several turns, between which an environment or tools answer the model."""

from lowroll.episodes.environments import PerEpisode, Setup
from lowroll.episodes.limits import Limits
from lowroll.episodes.running import run_episodes
