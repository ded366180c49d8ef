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

    The tokens are in depth-first order: those that continue a token follow it without a gap.

    Attributes:
        ids: [T], the tokens.
        indices: the index among the T of each token of the given sequences, laid end to end.
        paths: [S, longest], the index at each position of a branch's sequence; -1 past its end.
        batch: the T in a cache where each branch has pages of its own for its whole path.
        num_pages: how many pages that cache has.
        kv_slots: the index of each token of each path, and the slot that its key and value go to.
        ends: [T], the index after the last token that continues each token.
        places: [T, 2] on the host, each token's branch and its position.
    """

    ids: Tensor
    indices: Tensor
    paths: Tensor
    batch: PagedBatch
    num_pages: int
    kv_slots: tuple[Tensor, Tensor]
    ends: Tensor
    places: Tensor

    def ancestors(self, token: int) -> Tensor:
        """Return the indices of the tokens before one in its sequence. No device is waited for."""
        branch, position = self.places[token].tolist()
        return self.paths[branch, :position]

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
    padded = pad_sequence(branches, batch_first=True, padding_value=-1)
    on_paths = (padded >= 0).nonzero(as_tuple=True)
    ends = torch.empty(len(ids), dtype=torch.int64)
    for branch in branches:
        ends.index_fill_(0, branch, int(branch[-1]) + 1)
    return PrefixTree(
        ids=torch.tensor(ids, device=device),
        indices=torch.cat([paths[index] for index in range(len(sequences))]).to(device),
        paths=padded.to(device),
        batch=PagedBatch(*(tensor.to(device) for tensor in layout)),
        num_pages=int(num_pages.sum()),
        kv_slots=(padded[on_paths].to(device), slot_mapping(tables, *on_paths).to(device)),
        ends=ends.to(device),
        places=torch.stack([rows, positions], dim=1),
    )
