"""Finding where a reader would disagree with a checkpoint about which modules are quantized."""

from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto

from transformers import PreTrainedModel

from lowroll.compat.ignore_lists import sglang, transformers, vllm
from lowroll.compat.ignore_lists.matching import BadPatternError, Config, PartlyExemptError, Reading
from lowroll.errors import check_choice
from lowroll.planning import Plan
from lowroll.planning.modules import ServedModule

READERS = {
    "vllm": vllm.read,
    "sglang": sglang.read,
    "transformers": transformers.read,
    "compressed-tensors": transformers.read_as_library,
}
"""The function that reads a configuration as each program does, by the program's name."""


class Mistake(Enum):
    """The kinds of mistake that a reader makes."""

    EXEMPTS = auto()  # A pattern exempts a module that is stored quantized.
    MISSES = auto()  # No pattern exempts a module that is stored unquantized.
    UNTARGETED = auto()  # A module is stored quantized, but is given no format.
    SPLITS = auto()  # A pattern exempts part of a fused module, and the reader raises.
    RAISES = auto()  # A pattern does not compile, and the reader raises.


@dataclass(frozen=True)
class Misreading:
    """One mistake of one reader.

    Attributes:
        mistake: its kind.
        key: where the reader looks for the list; None if it reads none.
        module: the reader's name for the module.
        pattern: the pattern of the list that is at fault, if one is.
        weights: the names in the plan of the module's matrices.
    """

    mistake: Mistake
    key: str | None
    module: str | None = None
    pattern: str | None = None
    weights: tuple[str, ...] = ()


def misreadings(
    reader: str, dialect: str, config: Config, hf_model: PreTrainedModel, plan: Plan
) -> list[Misreading]:
    """List every mistake that a reader would make; none if it does not load the dialect at all.

    Args:
        reader: one of `READERS`.
        dialect: `fp8`, `modelopt`, `compressed-tensors` or `mxfp4`.
        config: `quantization_config` as written, or failing that all of `hf_quant_config.json`.
        hf_model: transformers' model, which may be on the meta device.
        plan: what the files hold.
    """
    check_choice("reader", reader, READERS)
    try:
        reading = READERS[reader](dialect, config, hf_model, plan)
    except BadPatternError as error:
        key, pattern = error.args
        return [Misreading(Mistake.RAISES, key, None, pattern)]
    if reading is None:
        return []
    found = []
    for module in reading.modules:
        mistake, pattern = _mistake(reading, module)
        # No list can describe a module of mixed formats; the rules for shapes report it.
        if mistake and not module.mixed:
            weights = tuple(entry.name for entry in module.entries)
            found.append(Misreading(mistake, reading.key, module.name, pattern, weights))
    return found


def declared_kept(dialect: str, config: Config, hf_model: PreTrainedModel, plan: Plan) -> set[str]:
    """Name the plan's unquantized entries that at least one reader expects to be unquantized."""
    names: set[str] = set()
    for read in READERS.values():
        with suppress(BadPatternError):
            if reading := read(dialect, config, hf_model, plan):
                for module in reading.modules:
                    if not module.quantized and _mistake(reading, module)[0] is None:
                        names.update(entry.name for entry in module.entries)
    return names


def _mistake(reading: Reading, module: ServedModule) -> tuple[Mistake | None, str | None]:
    """Return a reader's mistake about a module, if any, and the pattern that exempts it, if any."""
    try:
        pattern = reading.exempted_by(module)
    except PartlyExemptError as error:
        return Mistake.SPLITS, error.args[0]
    if pattern is not None:
        return (Mistake.EXEMPTS if module.quantized else None), pattern
    if module.quantized == reading.is_targeted(module):
        return None, None
    return (Mistake.UNTARGETED if module.quantized else Mistake.MISSES), None
