"""The greedy knapsack that spends bytes where they remove the most KL."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class GroupOption:
    """One way to hold a group: a weight set, with the group's size and estimated KL in it."""

    weight_set: str
    nbytes: int
    kl: float


class Frontier:
    """The best assignment for each number of bytes, given each group's options from the smallest.

    Sizes count only the groups, and not the tensors that are always kept.
    """

    def __init__(self, options: Mapping[str, list[GroupOption]]) -> None:
        self._options = options
        self.min_bytes = sum(own[0].nbytes for own in options.values())
        self.max_bytes = sum(own[-1].nbytes for own in options.values())

    def within(self, nbytes: int) -> dict[str, str]:
        """Take the upgrade that removes the most KL for each byte, until no more fit."""
        chosen = {group: own[0] for group, own in self._options.items()}
        spare = nbytes - self.min_bytes
        while True:
            gain_per_byte = {
                (group, option): (current.kl - option.kl) / (option.nbytes - current.nbytes)
                for group, current in chosen.items()
                for option in self._options[group]
                if 0 < option.nbytes - current.nbytes <= spare and option.kl <= current.kl
            }
            if not gain_per_byte:
                return {group: option.weight_set for group, option in chosen.items()}
            group, option = max(gain_per_byte, key=gain_per_byte.__getitem__)
            spare -= option.nbytes - chosen[group].nbytes
            chosen[group] = option

    def last_layers(self, nbytes: int) -> dict[str, str]:
        """Follow the usual rule instead: keep groups from the end, until `nbytes` are reached."""
        chosen = {group: own[0].weight_set for group, own in self._options.items()}
        size = self.min_bytes
        for group, own in reversed(list(self._options.items())):
            if size < nbytes:
                chosen[group] = own[-1].weight_set
                size += own[-1].nbytes - own[0].nbytes
        return chosen
