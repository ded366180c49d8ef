"""Where a reader would disagree with a checkpoint about which modules are quantized."""

from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto

from transformers import PreTrainedModel

from lowroll.compat.ignore_lists import sglang, transformers, vllm
from lowroll.compat.ignore_lists.matching import BadPatternError, Config, PartlyExemptError, Reading
from lowroll.errors import check_choice
from lowroll.planning import Plan
from lowroll.planning.modules import ServedModule

_READ = {
    "vllm": vllm.read,
    "sglang": sglang.read,
    "transformers": transformers.read,
    "compressed-tensors": transformers.read_as_library,
}
READERS = tuple(_READ)


class Mistake(Enum):
    EXEMPTS = auto()  # an entry exempts a module that is stored quantized
    MISSES = auto()  # no entry exempts a module that is stored unquantized
    UNTARGETED = auto()  # a module is stored quantized, but is given no format
    SPLITS = auto()  # an entry exempts part of a fused module, and the reader raises
    RAISES = auto()  # an entry is not a valid pattern, and the reader raises


@dataclass(frozen=True)
class Misreading:
    """One mistake of one reader.

    Attributes:
        key: where it looks for the list; None if it reads none.
        module: its name for the module.
        entry: the entry of the list that is at fault, if one is.
        weights: the names in the plan of the module's matrices.
    """

    mistake: Mistake
    key: str | None
    module: str | None = None
    entry: str | None = None
    weights: tuple[str, ...] = ()


def misreadings(
    reader: str, dialect: str, config: Config, model: PreTrainedModel, plan: Plan
) -> list[Misreading]:
    """Every mistake that a reader would make; none if it does not load the dialect at all.

    Args:
        reader: one of `READERS`.
        dialect: `fp8`, `modelopt`, `compressed-tensors` or `mxfp4`.
        config: `quantization_config` as written, or failing that all of `hf_quant_config.json`.
        model: the stock model, which may be on the meta device.
        plan: what the files hold.
    """
    check_choice("reader", reader, READERS)
    try:
        reading = _READ[reader](dialect, config, model, plan)
    except BadPatternError as error:
        key, entry = error.args
        return [Misreading(Mistake.RAISES, key, entry=entry)]
    if reading is None:
        return []
    # No list can describe a module of mixed formats; the rules for shapes report it.
    found = ((module, *_mistake(reading, module)) for module in reading.modules if not module.mixed)
    return [
        Misreading(mistake, reading.key, module.name, entry, tuple(e.name for e in module.entries))
        for module, mistake, entry in found
        if mistake
    ]


def declared_kept(dialect: str, config: Config, model: PreTrainedModel, plan: Plan) -> set[str]:
    """The plan's unquantized entries that at least one reader expects to find so."""
    names: set[str] = set()
    for read in _READ.values():
        with suppress(BadPatternError):
            if reading := read(dialect, config, model, plan):
                for module in reading.modules:
                    if not module.quantized and _mistake(reading, module)[0] is None:
                        names.update(entry.name for entry in module.entries)
    return names


def _mistake(reading: Reading, module: ServedModule) -> tuple[Mistake | None, str | None]:
    try:
        entry = reading.exempting(module)
    except PartlyExemptError as error:
        return Mistake.SPLITS, error.args[0]
    if entry is not None:
        return (Mistake.EXEMPTS if module.quantized else None), entry
    if module.quantized == reading.targeted(module):
        return None, None
    return (Mistake.UNTARGETED if module.quantized else Mistake.MISSES), None
