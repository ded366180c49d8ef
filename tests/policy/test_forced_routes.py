"""Replay of routes that a model would not choose, against the same routes forced by hand."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pytest
import served_types
import torch
from torch.nn import functional
from torch.testing import assert_close

from lowroll import LowrollError, Rollout, plan, score
from lowroll.planning import Role, expert_stacks

import families
from checks import assert_gradients_match, gradients

# As many tokens as experts, so that an indexer's scores have a router's shape and its top-k.
IDS = list(range(30, 31 + served_types.EXPERTS))
ROLLOUT = Rollout(prompt_ids=IDS[:2], token_ids=IDS[2:], logprobs=None)


def normalized(activation):
    """Make the rule that weighs the chosen experts by their scores' shares, times any factor."""

    def weigh(logits, topk_ids, config, layer):
        scores = activation(logits).gather(1, topk_ids)
        return scores / scores.sum(1, keepdim=True) * getattr(config, "routed_scaling_factor", 1)

    return weigh


def gemma(logits, topk_ids, config, layer):
    return logits.gather(1, topk_ids).softmax(1) * layer.router.per_expert_scale[topk_ids]


def sparsemixer(logits, topk_ids, config, layer):
    """Weigh each pick against the experts that are left and are not far below it."""
    weights = []
    is_taken = torch.zeros_like(logits, dtype=torch.bool)
    for pick in topk_ids.T[..., None]:
        own = logits.gather(1, pick)
        is_far = (own - logits) / logits.abs().maximum(own) > 2 * config.router_jitter_noise
        weights.append(logits.masked_fill(is_far | is_taken, -torch.inf).softmax(1).gather(1, pick))
        is_taken = is_taken.scatter(1, pick, True)
    return torch.cat(weights, 1)


SOFTMAX, SIGMOID = normalized(torch.exp), normalized(torch.sigmoid)
RULES = {
    "deepseek_v32": SIGMOID,
    "deepseek_v4": normalized(lambda logits: functional.softplus(logits).sqrt()),
    "glm_moe_dsa": SIGMOID,
    "kimi_k25": SIGMOID,
    "gemma4": gemma,
    "phimoe": sparsemixer,
    **dict.fromkeys(("dots1", "glm4_moe_lite", "lfm2_moe", "nemotron_h+latent"), SIGMOID),
    **dict.fromkeys(("ernie4_5_moe", "granitemoehybrid", "hunyuan_v1_moe"), SOFTMAX),
    **dict.fromkeys(("qwen3_next", "qwen3_vl_moe"), SOFTMAX),
}
QUICK = ("deepseek_v32", "deepseek_v4", "gemma4", "phimoe")


class Routing:
    """A tiny model with its MoE blocks and their routers' matrices."""

    def __init__(self, name):
        self.name = name
        self.model = (served_types if name in served_types.TYPES else families).model(name)
        planned = plan(self.model, "bf16")
        self.blocks = [self.model.get_submodule(block) for block in expert_stacks(planned)]
        self.routers = [entry.name for entry in planned.entries if entry.role is Role.ROUTER]
        self.num_experts = len(self.model.get_parameter(self.routers[0]))

    def own_routes(self):
        """Return the rollout with the experts that the model itself chooses."""
        seen = []
        with ExitStack() as hooks, torch.no_grad():
            for block in self.blocks:
                record = block.experts.register_forward_pre_hook(lambda _, x: seen.append(x[1]))
                hooks.enter_context(record)
            score(self.model, [ROLLOUT])
        return replace(ROLLOUT, experts=torch.stack(seen, 1))

    def foreign_routes(self):
        own = self.own_routes()
        return replace(own, experts=(own.experts + 1) % self.num_experts)

    def forced(self, routes):
        """Hand each block's experts these routes, with weights worked out here, while entered."""
        config = self.model.config.get_text_config()
        logits = []

        def record_logits(router, arguments):
            logits.append(arguments[0].flatten(0, -2) @ router.weight.T)

        def force(block, topk_ids, experts, arguments):
            return arguments[0], topk_ids, RULES[self.name](logits[-1], topk_ids, config, block)

        hooks = ExitStack()
        for block, name, topk_ids in zip(self.blocks, self.routers, routes.unbind(1), strict=True):
            router = self.model.get_submodule(name.removesuffix(".weight"))
            if not hasattr(router, "tid2eid"):  # A table leaves nothing to force.
                hooks.enter_context(router.register_forward_pre_hook(record_logits))
                hook = partial(force, block, topk_ids)
                hooks.enter_context(block.experts.register_forward_pre_hook(hook))
        return hooks


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=() if n in QUICK else pytest.mark.exhaustive) for n in RULES],
)
def routing(request):
    return Routing(request.param)


def test_foreign_routes_act_as_if_forced_by_hand(routing):
    model, rollout = routing.model, routing.foreign_routes()
    with routing.forced(rollout.experts):
        (expected,) = score(model, [rollout])
        expected_gradients = gradients(model, [rollout])
    assert (score(model, [rollout])[0] - expected).abs().max() > 1e-2
    assert_close(score(model, [rollout], replay=True)[0], expected, atol=1e-4, rtol=0)
    found = gradients(model, [rollout], replay=True)
    assert_gradients_match(found, expected_gradients, 1e-3)
    assert all(found[name].any() for name in routing.routers)


def test_its_own_routes_change_nothing(routing):
    rollouts = [routing.own_routes()]
    assert torch.equal(*(score(routing.model, rollouts, replay=r)[0] for r in (True, False)))


def test_sparsemixer_samples_in_training_unless_it_replays():
    routing = Routing("phimoe")
    rollouts = [routing.foreign_routes()]
    expected = gradients(routing.model, rollouts, replay=True)
    routing.model.train().gradient_checkpointing_enable()
    assert not torch.equal(routing.own_routes().experts, routing.own_routes().experts)
    assert_gradients_match(gradients(routing.model, rollouts, replay=True), expected, 1e-4)


def test_a_top_k_that_differs_by_layer_is_refused():
    model = families.model("hunyuan_v1_moe", moe_topk=[1, 2], num_experts_per_tok=[1, 2])
    with pytest.raises(LowrollError, match=r"one top-k for all layers.* has \[1, 2\]"):
        score(model, [ROLLOUT], replay=True)
