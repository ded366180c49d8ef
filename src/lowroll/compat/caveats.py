"""What other programs would make of a checkpoint that is yet to be written."""

from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedModel

from lowroll.checkpoint.dialects.base import QuantRule
from lowroll.checkpoint.writer.encoding import unstacked_modules
from lowroll.checkpoint.writer.spec import OutputSpec
from lowroll.compat.ignore_lists import READERS, misreadings
from lowroll.compat.loaders import LoaderFault, loader_faults
from lowroll.errors import LowrollError, short_list
from lowroll.weights.mapping import written_mappings


def caveats(
    spec: OutputSpec, hf_model: PreTrainedModel, quantization_config: dict[str, Any]
) -> Iterator[str]:
    """Yield the warnings for a checkpoint that is to be written with this configuration."""
    plan = spec.plan
    if (dialect := spec.dialect) is None:
        return
    for target in ("transformers", "vllm"):  # SGLang's silent faults are those of vLLM.
        if faults := [fault for fault in _faults(spec, target) if fault.warning]:
            yield max(faults, key=lambda fault: fault.drops_weight).warning
    for reader in READERS:
        found = misreadings(reader, dialect.NAME, quantization_config, hf_model, plan)
        if modules := [misreading.module or str(misreading.pattern) for misreading in found]:
            yield f"No ignore list can tell {reader} the truth about {short_list(modules)}."


def check_schemes(spec: OutputSpec, target: str) -> None:
    """Refuse an output that a server's loader would fail on."""
    for fault in _faults(spec, target):
        if fault.cause:
            raise LowrollError(f"{fault.cause} {fault.remedy}")


def _faults(spec: OutputSpec, target: str) -> Iterator[LoaderFault]:
    """Yield the faults of a target's loader on an output."""
    if (dialect := spec.dialect) is None:
        return
    unstacked = unstacked_modules(spec.plan, dialect)
    for entry in spec.plan.entries:
        if entry.scheme:
            # An entry's tensors are all written alike, so the first stands for the rest.
            mapping = written_mappings(entry, unstacked)[0]
            rule = QuantRule(entry.scheme, entry.activations)
            suffixes = dialect.suffixes(rule)
            names = suffixes.codes, suffixes.scale
            yield from loader_faults(
                target, dialect.NAME, spec.plan.model_type, mapping, rule, names, spec.rules
            )
