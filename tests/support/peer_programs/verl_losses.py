"""Run verl's own policy losses on the cases in a file, and store their results in its place."""

import sys

import torch
from verl.trainer.ppo.core_algos import get_policy_loss_fn
from verl.workers.config import ActorConfig

results = []
for settings, inputs in torch.load(sys.argv[1]):
    loss_fn = get_policy_loss_fn(settings.pop("loss_mode"))
    config = ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True, **settings)
    logprobs = inputs["log_prob"].requires_grad_()
    loss, metrics = loss_fn(**inputs, loss_agg_mode=config.loss_agg_mode, config=config)
    results.append((loss.detach(), torch.autograd.grad(loss, logprobs)[0], metrics))
torch.save(results, sys.argv[1])
