"""Sequences packed as a prefix tree, so that a prompt is computed once for all of its samples.

A token's bits depend only on the tokens before it, which is why sharing them changes nothing.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lowroll.kernels import PAGE_SIZE, PagedBatch


@dataclass(frozen=True)
class PrefixTree:
    """T tokens in S branches. A branch is a sequence, less the start that an earlier one holds.

    Attributes:
        ids: [T].
        places: which of the T is each token of the given sequences, laid end to end.
        paths: [S, longest], which of the T is at each position of a branch; -1 past its end.
        batch: the T in a cache where each branch has pages of its own for its whole path.
    """

    ids: Tensor
    places: Tensor
    paths: Tensor
    batch: PagedBatch

    @cached_property
    def cached(self) -> tuple[Tensor, Tensor]:
        """Each token of each path, and the slot that its key and value go to."""
        branches, positions = (self.paths >= 0).nonzero(as_tuple=True)
        slots = (
            self.batch.tables[branches, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        )
        return self.paths[branches, positions], slots

    @cached_property
    def grid(self) -> tuple[Tensor, Tensor]:
        """The branches' own tokens side by side, [S, most]; and where each of the T is in that."""
        counts = self.batch.sequences.bincount()
        steps = torch.arange(int(counts.max()), device=counts.device)
        filled = steps < counts[:, None]
        tokens = (counts.cumsum(0) - counts)[:, None] + steps * filled
        return tokens, filled.flatten().nonzero()[:, 0]


def build_prefix_tree(sequences: list[list[int]], share: bool, device: torch.device) -> PrefixTree:
    """Without `share`, as for a model with recurrent states, every branch starts at position 0."""
    ids: list[int] = []
    paths, branches, starts = {}, list[Tensor](), []
    previous, path = np.empty(0, np.int64), torch.empty(0, dtype=torch.int64)
    # In sorted order, no earlier sequence shares more with one than its neighbour does.
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        tokens = np.array(sequences[index])
        common = min(len(tokens), len(previous)) * share
        start = int(np.append(tokens[:common] != previous[:common], True).argmax())
        path = torch.cat([path[:start], torch.arange(len(tokens) - start) + len(ids)])
        paths[index], previous = path, tokens
        if start < len(tokens):
            ids += sequences[index][start:]
            branches.append(path)
            starts.append(start)

    lengths = torch.tensor([len(branch) for branch in branches])
    counts, pages = lengths - torch.tensor(starts), (lengths + PAGE_SIZE - 1) // PAGE_SIZE
    owners = torch.arange(len(branches)).repeat_interleave(counts)
    positions = torch.arange(len(ids)) + (lengths - counts.cumsum(0))[owners]
    steps = torch.arange(int(pages.max())).minimum(pages[:, None] - 1)
    tables = (pages.cumsum(0) - pages)[:, None] + steps
    slots = tables[owners, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    fields = positions, owners, slots, tables, torch.arange(len(branches))
    return PrefixTree(
        torch.tensor(ids, device=device),
        torch.cat([paths[index] for index in range(len(sequences))]).to(device),
        pad_sequence(branches, batch_first=True, padding_value=-1).to(device),
        PagedBatch(*(field.to(device) for field in fields)),
    )
