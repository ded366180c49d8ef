"""How far each contender of benchmarks/rollout.py is from the model in fp32.

Every contender scores the same tokens. The figure is the mean over them of KL(contender ‖ fp32),
summed over the contender's likeliest tokens, with all the others merged into one.
"""

import torch
from torch import Tensor

import lowroll

from engines import Lowroll, Setup
from workloads import Text

Top = tuple[list[list[int]], list[list[float]]]
"""The ids and logprobs of the likeliest tokens, at each position of an answer."""


def kl_by_position(top: Top, exact: Tensor) -> Tensor:
    ours = torch.tensor(top[1], dtype=torch.float64).exp()
    theirs = exact.gather(1, torch.tensor(top[0])).double().exp()
    # fp32 resolves no smaller remainder.
    q, p = (torch.cat([x, (1 - x.sum(1, True)).clamp(min=1e-6)], 1) for x in (ours, theirs))
    return (torch.xlogy(q, q / p) - q + p).sum(1)


class Reference:
    """On weights that are BF16, this is transformers in fp32 to within rounding, and faster."""

    def __init__(self, model: str, texts: list[Text]) -> None:
        self.engine = Lowroll(Setup(model, "bf16", {"kv_format": "fp32"}, 4096))
        self.exact = [self.engine.score(*text) for text in texts]

    def kl(self, tops: list[Top]) -> tuple[float, float]:
        """Return the mean KL, and its standard error over the texts."""
        pairs = zip(tops, self.exact, strict=True)
        sums = torch.stack([kl_by_position(*pair).sum() for pair in pairs])
        lengths = torch.tensor([len(each) for each in self.exact])
        mean = sums.sum() / lengths.sum()
        return float(mean), float((sums - mean * lengths).norm() / lengths.sum())

    def sampled_kl(self, prompt: list[int], ids: list[int], logprobs: list[float]) -> float:
        """Estimate the KL on one sample, by k3. It is noisy, but shows a sampler that is broken."""
        exact = self.engine.score(prompt, ids).gather(1, torch.tensor(ids)[:, None])[:, 0]
        return lowroll.mismatch([exact], [torch.tensor(logprobs)])["rollout_corr/k3_kl"]
