"""Where a reader would disagree with a checkpoint about which modules are quantized."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from transformers import PreTrainedModel

from lowroll.checkpoint.targets import sglang, transformers, vllm
from lowroll.checkpoint.targets.matching import BadPatternError, Config, PartlyExemptError, Reading
from lowroll.errors import check_choice
from lowroll.planning import Plan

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
    """One mistake, with the config's key, the reader's name for the module, and the entry."""

    mistake: Mistake
    key: str | None
    module: str | None = None
    entry: str | None = None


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
    return list(_mistakes(reading)) if reading else []


def _mistakes(reading: Reading) -> Iterator[Misreading]:
    for module in reading.modules:
        if module.mixed:  # no list can describe it; it is a matter of shape
            continue
        try:
            entry = reading.exempting(module)
        except PartlyExemptError as error:
            yield Misreading(Mistake.SPLITS, reading.key, module.name, error.args[0])
            continue
        if not module.quantized:
            if entry is None and reading.targeted(module):
                yield Misreading(Mistake.MISSES, reading.key, module.name)
        elif entry is not None:
            yield Misreading(Mistake.EXEMPTS, reading.key, module.name, entry)
        elif not reading.targeted(module):
            yield Misreading(Mistake.UNTARGETED, reading.key, module.name)
