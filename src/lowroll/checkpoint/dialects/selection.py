"""Finding the dialect that a checkpoint is in."""

import os
from dataclasses import replace

from lowroll.checkpoint.dialects import compressed_tensors, fp8, modelopt, mxfp4
from lowroll.checkpoint.dialects.declaration import Declaration, Dialect
from lowroll.checkpoint.json_section import JsonSection
from lowroll.errors import LowrollError
from lowroll.planning import fetch

_ALL: tuple[Dialect, ...] = (fp8, modelopt, compressed_tensors, mxfp4)
DIALECTS = {dialect.NAME: dialect for dialect in _ALL}
CONFIG_KEYS = ("quantization_config", "compression_config")
"""Where a declaration may stand, in config.json or in its `text_config`."""


def divides(name: str) -> bool:
    """Whether the scale of this name is a divisor. All others multiply."""
    packed = compressed_tensors.PACKED
    return name.endswith((packed.global_scale, packed.input_scale))


def read_declaration(model: str | os.PathLike[str]) -> Declaration | None:
    """What config.json and hf_quant_config.json declare; None if neither says anything."""
    declared = _in_config(JsonSection.read(path)) if (path := fetch(model, "config.json")) else None
    if (path := fetch(model, modelopt.FILE)) is None:
        return declared
    own = modelopt.parse(JsonSection.read(path))
    if declared is None:
        return own
    if declared.dialect != own.dialect or _meaning(declared) != _meaning(own):
        raise LowrollError(
            f"{declared.path} and {own.path} declare different quantizations. Remove or correct "
            "the one that is out of date."
        )
    kv_format = "fp8" if "fp8" in (declared.kv_format, own.kv_format) else "bf16"
    return replace(declared, ignore={**own.ignore, **declared.ignore}, kv_format=kv_format)


def _meaning(declaration: Declaration) -> set[object]:
    return {(r.scheme, r.activations, frozenset(r.targets)) for r in declaration.rules}


def _in_config(config: JsonSection) -> Declaration | None:
    holders = (config, config.section("text_config"))
    sections = (holder.section(key) for holder in holders for key in CONFIG_KEYS)
    if (section := next((each for each in sections if each.values), None)) is None:
        return None
    # Older releases of ModelOpt name no method.
    unnamed = modelopt.NAME if section.values.keys() & {"quant_algo", "quantization"} else None
    methods = {method: dialect for dialect in _ALL for method in dialect.METHODS}
    return methods[section.choice("quant_method", tuple(methods), unnamed)].parse(section)
