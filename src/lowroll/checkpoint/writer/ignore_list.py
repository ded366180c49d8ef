"""The list of modules that a target must leave unquantized.

Targets differ in what they make of a glob, a pattern or a partial name, and agree only on a
module's full name. They also differ in what they call a module, so each of its names is listed.
Only ModelOpt's readers share a glob, which stands for a whole prediction layer.
"""

import re
from collections.abc import Iterable, Iterator

from lowroll.checkpoint import StoredWeight
from lowroll.checkpoint.dialects import Dialect, modelopt
from lowroll.planning import Entry, Plan, Role
from lowroll.planning.modules import FUSED_NAMES, experts_module, module_of, parent_of
from lowroll.planning.server_names import kept_names
from lowroll.weights.mapping import unstacked_mappings

_NEVER_QUANTIZED = (Role.EMBEDDING, Role.CONVOLUTION, Role.NORM, Role.BIAS)
_EXPERTS = re.compile(r".*\.experts(?=\.)")
_LAYER = re.compile(r"^(.*?\.)?layers\.\d+\.")


def ignore_list(
    plan: Plan, unexpected: Iterable[StoredWeight], dialect: Dialect | None = None
) -> list[str]:
    """List the modules that a plan keeps, and those of the matrices that the model lacks."""
    names = [name for entry in plan.entries if not entry.scheme for name in module_names(entry)]
    numbered = (_LAYER.match(entry.name) for entry in plan.entries if entry.role is not Role.TOWER)
    num_layers = len({layer[0] for layer in numbered if layer})
    names += kept_names(plan)
    for weight in unexpected:
        if weight.codes and len(weight.codes.shape) > 1:
            for module in (weight.module, *_EXPERTS.findall(weight.name)):
                names += _extra_names(module, plan.model_type, num_layers, dialect)
    return list(dict.fromkeys(names))


def _extra_names(
    module: str, model_type: str, num_layers: int, dialect: Dialect | None
) -> Iterator[str]:
    """Yield the names of a module that the model lacks, which is usually in a prediction layer."""
    for name in (module, _name_in_draft_model(module, model_type, num_layers)):
        if dialect is modelopt and (layer := _LAYER.match(name)):
            # NVIDIA's spelling. Given a projection of latent attention by its full name, SGLang
            # would exempt it in every layer.
            yield f"{layer[0]}*"
        else:
            yield name
            # Some of vLLM's draft models ask for a fused layer only by its own name.
            parent, _, leaf = name.rpartition(".")
            if leaf in FUSED_NAMES and not _EXPERTS.match(name):
                yield f"{parent}.{FUSED_NAMES[leaf]}"


def _name_in_draft_model(module: str, model_type: str, num_layers: int) -> str:
    """Give a module of a prediction layer the name that vLLM looks for in the list."""
    if model_type == "step3p7":
        return _LAYER.sub(r"\g<0>mtp_block.", module, count=1)
    if model_type == "deepseek_v4" and (draft := re.match(r"mtp\.(\d{1,9})\.(.*)", module)):
        name = draft[2].replace("shared_experts.w2", "shared_experts.down_proj")
        return f"model.layers.{num_layers + int(draft[1])}.{name}"
    return module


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
