"""Sequences packed as a prefix tree, so that a prompt is computed once for all of its samples.

A token's bits depend only on the tokens before it, which is why sharing them changes nothing.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lowroll.engine.cache import slot_mapping
from lowroll.kernels import PAGE_SIZE, PagedBatch


@dataclass(frozen=True)
class PrefixTree:
    """T tokens in S branches. A branch is a sequence, less the prefix that an earlier one holds.

    Attributes:
        ids: [T], the tokens.
        indices: the index among the T of each token of the given sequences, laid end to end.
        paths: [S, longest], the index at each position of a branch's sequence; -1 past its end.
        batch: the T in a cache where each branch has pages of its own for its whole path.
    """

    ids: Tensor
    indices: Tensor
    paths: Tensor
    batch: PagedBatch

    @cached_property
    def kv_slots(self) -> tuple[Tensor, Tensor]:
        """The index of each token of each path, and the slot that its key and value go to."""
        rows, positions = (self.paths >= 0).nonzero(as_tuple=True)
        return self.paths[rows, positions], slot_mapping(self.batch.block_tables, rows, positions)

    @cached_property
    def padding(self) -> tuple[Tensor, Tensor]:
        """The indices that pad the branches' own tokens to [S, longest], and those that undo it."""
        counts = self.batch.sequences.bincount()
        columns = torch.arange(int(counts.max()), device=counts.device)
        filled = columns < counts[:, None]
        padded = (counts.cumsum(0) - counts)[:, None] + columns * filled
        return padded, filled.flatten().nonzero()[:, 0]


def build_prefix_tree(sequences: list[list[int]], share: bool, device: torch.device) -> PrefixTree:
    """Pack sequences into a tree. Without `share`, as for recurrent models, each is kept whole."""
    ids: list[int] = []
    paths = {}  # of every sequence, by its index
    branches = []  # the paths that add tokens
    num_new = []  # how many each of those adds
    previous = np.empty(0, np.int64)
    path = torch.empty(0, dtype=torch.int64)
    # In sorted order, no earlier sequence shares more with one than its neighbour does.
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        tokens = np.array(sequences[index])
        overlap = min(len(tokens), len(previous)) if share else 0
        shared = int(np.append(tokens[:overlap] != previous[:overlap], True).argmax())
        path = torch.cat([path[:shared], len(ids) + torch.arange(len(tokens) - shared)])
        paths[index] = path
        previous = tokens
        if shared < len(tokens):
            ids += sequences[index][shared:]
            branches.append(path)
            num_new.append(len(tokens) - shared)

    lengths = torch.tensor(list(map(len, branches)))
    counts = torch.tensor(num_new)
    rows = torch.arange(len(branches)).repeat_interleave(counts)
    positions = torch.arange(len(ids)) + (lengths - counts.cumsum(0))[rows]
    # Each branch gets consecutive pages. A short block table repeats its last page.
    num_pages = (lengths + PAGE_SIZE - 1) // PAGE_SIZE
    columns = torch.arange(int(num_pages.max())).minimum(num_pages[:, None] - 1)
    tables = (num_pages.cumsum(0) - num_pages)[:, None] + columns
    slots = slot_mapping(tables, rows, positions)
    layout = positions, rows, slots, tables, torch.arange(len(branches))
    return PrefixTree(
        torch.tensor(ids, device=device),
        torch.cat([paths[index] for index in range(len(sequences))]).to(device),
        pad_sequence(branches, batch_first=True, padding_value=-1).to(device),
        PagedBatch(*(tensor.to(device) for tensor in layout)),
    )
