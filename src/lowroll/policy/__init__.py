"""The model that is trained: scoring with it, replaying routes in it, and making it exact."""

from lowroll.policy.exact import make_exact
from lowroll.policy.lora import lora_policy
from lowroll.policy.scoring import score
