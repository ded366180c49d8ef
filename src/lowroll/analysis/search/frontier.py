"""Spending bytes where they remove the most KL."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Option:
    """One way to hold a group: a set of weights, its size, and its estimated KL."""

    name: str
    nbytes: int
    kl: float


class _Upgrade(NamedTuple):
    gain: float
    group: str
    option: Option


class Frontier:
    """`options` lists each group's, the smallest first."""

    def __init__(self, options: Mapping[str, list[Option]]) -> None:
        self._options = options
        self.least = sum(own[0].nbytes for own in options.values())
        self.most = sum(own[-1].nbytes for own in options.values())

    def within(self, nbytes: int) -> dict[str, str]:
        """Takes the upgrade that gains most for each byte, of those that fit, until none does."""
        chosen, spare = {group: own[0] for group, own in self._options.items()}, nbytes - self.least
        while upgrades := [
            _Upgrade((now.kl - option.kl) / (option.nbytes - now.nbytes), group, option)
            for group, now in chosen.items()
            for option in self._options[group]
            if 0 < option.nbytes - now.nbytes <= spare and option.kl <= now.kl
        ]:
            _, group, option = max(upgrades, key=lambda upgrade: upgrade.gain)
            spare -= option.nbytes - chosen[group].nbytes
            chosen[group] = option
        return {group: option.name for group, option in chosen.items()}

    def last_layers(self, nbytes: int) -> dict[str, str]:
        """The usual rule, at no fewer bytes: leave groups unquantized, from the end backwards."""
        chosen, size = {group: own[0].name for group, own in self._options.items()}, self.least
        for group, own in reversed(list(self._options.items())):
            if size < nbytes:
                chosen[group], size = own[-1].name, size + own[-1].nbytes - own[0].nbytes
        return chosen
