"""The warnings of `convert`, about readers that would load its output wrongly and not fail."""

from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedModel

from lowroll.checkpoint.writer.encoding import unstacked_modules
from lowroll.checkpoint.writer.spec import OutputSpec
from lowroll.compat.ignore_lists import READERS, misreadings
from lowroll.compat.loaders import loader_faults
from lowroll.errors import short_list
from lowroll.weights.mapping import written_mappings


def caveats(
    spec: OutputSpec, hf_model: PreTrainedModel, quantization_config: dict[str, Any]
) -> Iterator[str]:
    """Yield the warnings for a checkpoint that is to be written with this configuration."""
    plan = spec.plan
    if (dialect := spec.dialect) is None:
        return
    unstacked = unstacked_modules(plan, dialect)
    # An entry's tensors are all written alike, so the first stands for the rest.
    written = [
        (written_mappings(entry, unstacked)[0], entry.scheme, dialect.suffixes(entry.scheme).scale)
        for entry in plan.entries
        if entry.scheme
    ]
    for target in ("transformers", "vllm"):  # SGLang's faults are those of vLLM.
        faults = [
            fault
            for mapping, scheme, suffix in written
            for fault in loader_faults(
                target, dialect.NAME, plan.model_type, mapping, scheme, suffix
            )
            if fault.warning
        ]
        if faults:
            yield max(faults, key=lambda fault: fault.drops_weight).warning
    for reader in READERS:
        found = misreadings(reader, dialect.NAME, quantization_config, hf_model, plan)
        if modules := [misreading.module or str(misreading.pattern) for misreading in found]:
            yield f"No ignore list can tell {reader} the truth about {short_list(modules)}."
