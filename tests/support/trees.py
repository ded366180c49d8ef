"""Attention over a prefix tree with random inputs, and its gradients by definition."""

import torch

from lowroll.formats import E4M3
from lowroll.kernels.gradients import TreeAttention
from lowroll.policy.exact.tree import build_prefix_tree

KV_SCALES = (0.013, 0.021)


def branching(length):
    """List sequences that part early, midway and at the last token, and one that shares nothing."""
    trunk = [1] * length
    forks = [trunk[: length * k // 5] + [2] * (length // 6 + k) for k in (1, 3, 4)]
    return [trunk, *forks, [*trunk[:-1], 3], [*forks[1][:-2], 4], trunk[:7], [5] * (length // 4)]


class Problem:
    """The inputs of attention, on the host. BF16 holds the queries and `dy` exactly."""

    def __init__(
        self,
        length,
        heads=4,
        kv_heads=2,
        size=24,
        v_size=None,
        kv_dtype=torch.bfloat16,
        window=None,
        chunk=None,
        sinks=False,
    ):
        self.sequences = branching(length)
        self.tree = build_prefix_tree(self.sequences, share=True, device=torch.device("cpu"))
        count, positions = len(self.tree.ids), self.tree.batch.positions
        self.kv_dtype, self.scale = kv_dtype, 2 * size**-0.5
        self.kv_scales = KV_SCALES if kv_dtype is torch.uint8 else (1.0, 1.0)
        self.window_start = None
        if window or chunk:
            starts = positions - (window - 1) if window else positions // chunk * chunk
            self.window_start = starts.clamp(min=0)
        keys = torch.randn(count, kv_heads, size)
        values = keys[..., :v_size] if v_size else torch.randn(keys.shape)
        queries = torch.randn(count, heads, size).bfloat16().float()
        self.inputs = queries, keys, values, torch.randn(heads) + 3 if sinks else None
        self.dy = torch.randn(count, heads, values.shape[2]).bfloat16().float()

    def on(self, device):
        """Return the tree and its attention on a device."""
        tree = build_prefix_tree(self.sequences, share=True, device=device)
        starts = None if self.window_start is None else self.window_start.to(device)
        settings = self.kv_dtype, self.kv_scales, self.scale, starts
        return tree, TreeAttention(tree.batch, tree.paths, tree.ends, *settings)

    def solution(self):
        """Return the output and the gradients, from a mask that is read off the sequences."""
        count = len(self.dy)
        visible = torch.zeros(count, count, dtype=torch.bool)
        for path in self.tree.indices.split(list(map(len, self.sequences))):
            visible[path[:, None], path] = torch.ones(len(path), len(path)).tril().bool()
        if self.window_start is not None:
            visible &= self.tree.batch.positions >= self.window_start[:, None]
        queries, keys, values, sinks = self.inputs
        stored = map(self._stored, (keys, values), self.kv_scales)
        leaves = [x.double().requires_grad_() for x in (queries, *stored, sinks) if x is not None]
        k, v = (x.repeat_interleave(queries.shape[1] // x.shape[1], 1) for x in leaves[1:3])
        weights = (torch.einsum("thd,shd->hts", leaves[0], k) * self.scale).exp() * visible
        totals = weights.sum(2, keepdim=True)
        totals = totals if sinks is None else totals + leaves[3].exp()[:, None, None]
        output = torch.einsum("hts,shd->thd", weights / totals, v)
        grads = torch.autograd.grad(output, leaves, self.dy.double())
        return output.detach().float(), [grad.float() for grad in grads]

    def _stored(self, x, scale):
        if self.kv_dtype is torch.uint8:
            return E4M3.decode(E4M3.encode(x / scale)) * scale
        return x.to(self.kv_dtype)


def assert_close_by_token(found, expected, tolerance):
    """Compare gradients a token at a time, so that no wrong row hides among the right ones."""
    found = [grad.cpu() for grad in found if grad is not None]
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert ours.shape == theirs.shape
        errors, sizes = (x.reshape(len(x), -1).norm(dim=1) for x in (ours - theirs, theirs))
        assert (errors <= tolerance * (sizes + sizes.mean())).all(), index
