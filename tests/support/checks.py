"""Assertions about bits, rollouts and gradients."""

import torch

from lowroll import score


def same_bits(a, b):
    """Unlike `torch.equal`, this tells 0.0 from -0.0 and minds the type."""
    raw = [x.contiguous().flatten().view(torch.uint8) for x in (a, b)]
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(*raw)


def same_rollouts(first, second):
    return len(first) == len(second) and all(
        a.token_ids == b.token_ids
        and same_bits(a.logprobs, b.logprobs)
        and (a.experts is b.experts is None or same_bits(a.experts, b.experts))
        for a, b in zip(first, second, strict=True)
    )


def assert_sampled_among_top(rollout):
    """Assert that the top logprobs are in order, and hold each sampled token with its logprob."""
    assert torch.equal(rollout.top_logprobs, rollout.top_logprobs.sort(descending=True).values)
    is_sampled = rollout.top_token_ids == torch.tensor(rollout.token_ids)[:, None]
    assert torch.equal(
        rollout.top_logprobs[is_sampled & rollout.top_logprobs.isfinite()], rollout.logprobs
    )


def assert_exact(policy, rollouts):
    with torch.no_grad():
        for logprobs, rollout in zip(score(policy, rollouts), rollouts, strict=True):
            assert same_bits(logprobs.cpu(), rollout.logprobs)


def gradients(policy, rollouts, **options):
    """Return the gradients of a sum of the logprobs in which each has a weight of its own."""
    policy.zero_grad()
    logprobs = torch.cat(score(policy, rollouts, **options))
    (logprobs * torch.arange(len(logprobs)).cos().to(logprobs)).sum().backward()
    return {name: p.grad for name, p in policy.named_parameters() if p.grad is not None}


def assert_gradients_match(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    floor = 1e-4 * max(gradient.norm() for gradient in theirs.values())  # some are zero in theory
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() <= tolerance * max(gradient.norm(), floor), name


def assert_invariant(run, count):
    """Assert that `run(rows)` gives a row the same bits in any batch, on any number of threads."""
    whole = run(torch.arange(count))
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        for size in (1, 2, 3, 4, 5, 6, 7, 13, count):
            rows = torch.randperm(count)[:size]
            assert same_bits(run(rows), whole[rows]), (threads, size)


def assert_same_tensors(sent, written):
    assert sent.keys() == written.keys()
    for name, tensor in written.items():
        is_plain = tensor.is_floating_point() and tensor.itemsize > 1
        assert same_bits(
            sent[name].float() if is_plain else sent[name], tensor.float() if is_plain else tensor
        ), name
