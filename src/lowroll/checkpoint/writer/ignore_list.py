"""The list of modules that a target must leave unquantized.

Targets differ in what they make of a glob, a pattern or a partial name, and agree only on a
module's full name. They also differ in what they call a module, so each of its names is listed.
"""

import re
from collections.abc import Iterable, Iterator

from lowroll.checkpoint import StoredWeight
from lowroll.planning import Entry, Plan, Role
from lowroll.planning.modules import experts_module, module_of, parent_of
from lowroll.weights.mapping import unstacked_mappings

_NEVER_QUANTIZED = (Role.EMBEDDING, Role.CONVOLUTION, Role.NORM, Role.BIAS)
_EXPERTS = re.compile(r".*\.experts(?=\.)")


def ignore_list(plan: Plan, unexpected: Iterable[StoredWeight]) -> list[str]:
    """List the modules that a plan keeps, and those of the matrices that the model lacks."""
    names = [name for entry in plan.entries if not entry.scheme for name in module_names(entry)]
    for weight in unexpected:
        if weight.codes and len(weight.codes.shape) > 1:
            names += [weight.module, *_EXPERTS.findall(weight.name)]
    return list(dict.fromkeys(names))


def module_names(entry: Entry) -> Iterator[str]:
    """Yield every name under which a target may look for an entry's module."""
    yield from map(module_of, entry.tied)  # an LM head that is tied to the embedding
    if entry.role is Role.EXPERTS:
        # Servers ask for the experts' module or its first expert; llm-compressor, for every expert.
        for module in dict.fromkeys((experts_module(entry), parent_of(entry.name))):
            yield module
            yield from (module_of(m.tensor.name) for m in unstacked_mappings(entry, module))
    elif entry.role in _NEVER_QUANTIZED or len(entry.shape) != 2:
        return
    weights = (*(piece.name for piece in entry.pieces), entry.name)
    yield from (module_of(name) for name in weights if name.endswith(".weight"))
