"""The list of modules that readers must leave unquantized.

Readers differ in what they make of a glob, a pattern or a partial name, and agree only on a
module's full name. They also differ in what they call a module, so each of its names is listed.
"""

import re
from collections.abc import Iterable, Iterator

from lowroll.checkpoint.inventory import StoredWeight
from lowroll.planning import Entry, Plan, Role
from lowroll.planning.modules import module_of
from lowroll.weights.mapping import experts_module, parent_of, unstacked_mappings

_NEVER_QUANTIZED = (Role.EMBEDDING, Role.CONVOLUTION, Role.NORM, Role.BIAS)
_EXPERTS = re.compile(r".*\.experts(?=\.)")


def ignore_list(plan: Plan, strays: Iterable[StoredWeight]) -> list[str]:
    names = [name for entry in plan.entries if not entry.scheme for name in names_of(entry)]
    for stray in strays:
        if stray.codes and len(stray.codes.shape) > 1:
            names += [stray.module, *_EXPERTS.findall(stray.name)]
    return list(dict.fromkeys(names))


def names_of(entry: Entry) -> Iterator[str]:
    yield from map(module_of, entry.tied)  # an LM head that is tied to the embedding
    if entry.role is Role.EXPERTS:
        # Servers ask for the set or for its first expert; llm-compressor, for every expert.
        for module in dict.fromkeys((experts_module(entry), parent_of(entry.name))):
            yield module
            yield from (module_of(place.piece.name) for place in unstacked_mappings(entry, module))
    elif entry.role in _NEVER_QUANTIZED or len(entry.shape) != 2:
        return
    weights = (*(piece.name for piece in entry.pieces), entry.name)
    yield from (module_of(name) for name in weights if name.endswith(".weight"))
