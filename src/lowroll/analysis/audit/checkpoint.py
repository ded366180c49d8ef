"""A quantized checkpoint under audit: what it stores, and whether its source is the right one."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from huggingface_hub.repocard import metadata_load

from lowroll.analysis.audit.results import CheckpointResult
from lowroll.checkpoint import Checkpoint
from lowroll.checkpoint.dialects import read_quant_config
from lowroll.conversion.check import check, issues
from lowroll.conversion.check.comparison import check_same_model
from lowroll.engine.loading import is_quantized
from lowroll.errors import LowrollError, short_list
from lowroll.formats import scheme_for
from lowroll.planning import Plan, Role, family_of, fetch, make_plan, meta_model, read_config
from lowroll.planning.plan_file import with_entries
from lowroll.utils.isolation import warn
from lowroll.utils.progress import Progress
from lowroll.weights import CalibratedScales

_OTHER_WEIGHTS = (issues.LARGE_ERROR.kind, issues.CHANGED_WEIGHT.kind)
# Tools rewrite these keys of a configuration, and none changes a logit.
_BOOKKEEPING = (
    *("_name_or_path", "architectures", "auto_map", "transformers_version", "dtype", "use_cache"),
    *("quantization_config", "compression_config", "bos_token_id", "eos_token_id", "pad_token_id"),
)


def check_unquantized(model: str) -> None:
    """Refuse a quantized checkpoint that comes without its source, as no trainer would hold it."""
    if not is_quantized(model, read_config(model)):
        return
    base = _base_model(model)
    hint = f" Its model card names {base!r} as its base, which may be that model." if base else ""
    raise LowrollError(
        f"{model} is already quantized. To compare it with the model that it was made from, add "
        f"--against SOURCE.{hint} If it was published only in this form, it is its own source."
    )


def _base_model(model: str) -> str | None:
    """Read the model that a checkpoint's card says it was quantized from, if it says.

    A card may be a copy of the source's, whose base is one step further back. So the card must call
    the relation `quantized`, or the checkpoint must be named after the base.
    """
    try:
        card = fetch(model, "README.md")
        metadata = (metadata_load(card) if card else None) or {}
    except Exception:  # whatever the Hub or the YAML parser raises; the card only gives a hint
        return None
    base = metadata.get("base_model")
    base = base[0] if isinstance(base, list) and len(base) == 1 else base
    if not isinstance(base, str):
        return None
    is_namesake = base.rpartition("/")[2].lower() in model.lower()
    return base if is_namesake or metadata.get("base_model_relation") == "quantized" else None


@dataclass(frozen=True)
class Recipe:
    """The settings that make a checkpoint's precision anew from its source, as training does.

    Attributes:
        format: a format's name, or None if only `plan` describes it.
        activations: those of that format.
        plan: the checkpoint's formats for linear layers and experts. All else is kept.
    """

    format: str | None
    activations: str | None
    kv_format: str
    plan: Plan


class AuditedCheckpoint:
    """A quantized checkpoint and its source. Making one reads only their configurations.

    Attributes:
        kv_format: the format of the KV cache that the checkpoint declares.
    """

    def __init__(self, location: str, source: str) -> None:
        self.location = location
        self.source = source
        self._configs = config, source_config = read_config(location), read_config(source)
        self._source_is_quantized = is_quantized(source, source_config)
        if not is_quantized(location, config):
            remedy = "Swap the two." if self._source_is_quantized else "Audit it without that."
            raise LowrollError(
                f"--against names the source of a quantized checkpoint, and {location} is not "
                f"quantized. {remedy}"
            )
        family_of(config)  # refuses a model that the engine does not run
        declared = read_quant_config(location)
        assert declared
        declared.check_group_sizes()
        self.kv_format = declared.kv_format
        plan, source_plan = (make_plan(meta_model(each)) for each in self._configs)
        check_same_model(plan, source_plan, location, source)

    @cached_property
    def _reader(self) -> Checkpoint:
        return Checkpoint(self.location)

    @cached_property
    def plan(self) -> Plan:
        """The plan that its files follow."""
        if stored := _stored_plan(self.location, self._reader):
            return stored
        raise LowrollError(
            f"No weight of {self.location} is quantized, so there is only its source to audit."
        )

    @property
    def scales(self) -> CalibratedScales:
        """Its static input scales and KV scales."""
        return self._reader.scales(self.plan)

    @property
    def recipe(self) -> Recipe:
        """The way to train in its precision."""
        entries = []
        for entry in self.plan.entries:
            if entry.scheme and entry.role in (Role.LINEAR, Role.EXPERTS):
                entries.append(replace(entry, scheme=scheme_for(entry.scheme.name)))
            else:
                entries.append(replace(entry, scheme=None, activations="none"))
        plan = with_entries(self.plan, entries)
        layers = (entry for entry in entries if entry.role in (Role.LINEAR, Role.EXPERTS))
        (_, activations), *others = {(entry.scheme, entry.activations) for entry in layers}
        if others:
            return Recipe(None, None, self.kv_format, plan)
        return Recipe(plan.format, activations, self.kv_format, plan)

    def compare(self, progress: Progress) -> CheckpointResult:
        """Compare its settings and each of its weights with the source's, and warn of others."""
        quantized = [entry for entry in self.plan.entries if entry.scheme]
        progress.begin("comparing with the source", 100)
        percent = 0

        def advance(done: int, total: int) -> None:
            nonlocal percent
            before, percent = percent, 100 * done // total
            progress.advance(percent - before)

        report = check(self.location, against=self.source, progress=advance)
        changed = [f for f in report.findings if f.kind in _OTHER_WEIGHTS]
        source_plan = self._source_is_quantized and _stored_plan(self.source)
        ours, theirs = (config.get_text_config().to_dict() for config in self._configs)
        result = CheckpointResult(
            format=self.plan.format,
            dialect=report.dialect,
            activations=sorted({entry.activations for entry in quantized}),
            kv_format=self.kv_format,
            source_format=source_plan.format if source_plan else None,
            changed_weights=[name for finding in changed for name in finding.names],
            changed_settings=_differing_keys(ours, theirs),
            findings=list(dict.fromkeys(f.kind for f in report.findings if f not in changed)),
        )
        if result.changed_weights:
            warn(
                f"{self.source} may not be the source of {self.location}: they hold other values "
                f"in {short_list(result.changed_weights, 1)}."
            )
        return result


def _stored_plan(location: str, reader: Checkpoint | None = None) -> Plan | None:
    bf16_plan = make_plan(meta_model(read_config(location, download=True)))
    return (reader or Checkpoint(location)).stored_plan(bf16_plan)


def _differing_keys(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    """List the settings that both configurations have, with different values."""
    shared = (key for key in ours if key in theirs and key not in _BOOKKEEPING)
    return [key for key in shared if ours[key] != theirs[key]]
