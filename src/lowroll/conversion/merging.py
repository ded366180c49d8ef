"""The adapter of a conversion: how it is merged, and the report on that."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from lowroll.checkpoint.adapters import (
    adapter_folder,
    check_not_merged_in,
    load_with_adapter,
    read_base_info,
)
from lowroll.checkpoint.lora_config import NeedsMerging
from lowroll.checkpoint.lora_files import read_lora
from lowroll.checkpoint.writer.source import ConversionSource
from lowroll.errors import LowrollError
from lowroll.planning import Model, Plan, read_config
from lowroll.weights.lora import Lora
from lowroll.weights.merge_error import MergeReport, UpdateSums, shares_of_update, warn_of_loss

_KEEP_THE_ADAPTER = "To keep all of it, run the base model with the adapter unmerged (--adapter)."


@dataclass(frozen=True)
class OpenAdapter:
    """An adapter on disk that is ready to be merged.

    Attributes:
        model: the base model; or, if PEFT has to merge the adapter, both of them in memory.
        lora: in the first case, the factors to add to the weights as they stream.
    """

    folder: Path
    model: Model
    lora: Lora | None


def open_adapter(model: Model, adapter: str | os.PathLike[str], plan: Plan) -> OpenAdapter:
    """Read plain LoRA, and let PEFT load the model with any other adapter, or a merged run's."""
    folder = adapter_folder(adapter)
    if not read_base_info(folder).merged:
        check_not_merged_in(model, folder)
        try:
            lora = read_lora(folder, read_config(model), plan, with_towers=True)
            _check_streams(folder, lora, plan)
        except NeedsMerging as refusal:
            cause = refusal.cause
        else:
            return OpenAdapter(folder, model, lora)
        try:
            return OpenAdapter(folder, load_with_adapter(model, folder), None)
        except LowrollError as error:
            raise LowrollError(f"{cause}, so PEFT has to merge it. {error}") from error
    return OpenAdapter(folder, load_with_adapter(model, folder), None)


def _check_streams(folder: Path, lora: Lora, plan: Plan) -> None:
    """Refuse an adapter in a fused group that transformers rearranges, which is only copied."""
    groups = {entry.group for entry in plan.entries if entry.name in lora.factors}
    for entry in plan.entries:
        if entry.group in groups and any(piece.rearranged for piece in entry.pieces):
            raise NeedsMerging.of(folder, f"factors for {entry.name}, which is rearranged on disk")


def report_merge(
    source: ConversionSource, adapter: OpenAdapter | None, sums: Collection[UpdateSums], plan: Plan
) -> MergeReport | None:
    """Describe a finished conversion's merge, if it had one, and warn if rounding undid much."""
    if source.unmerged is None:
        return None
    kept, error, lost = shares_of_update(sums)
    adapted = [entry for entry in plan.entries if entry.name in source.unmerged.adapted]
    rounded_to = {entry.scheme.name if entry.scheme else "BF16" for entry in adapted}
    warn_of_loss(lost, " and ".join(sorted(rounded_to)), _KEEP_THE_ADAPTER)
    config = source.checkpoint.quant_config
    into = "+".join(sorted({rule.scheme.name for rule in config.rules})) if config else ""
    trained_on = read_base_info(adapter.folder).format if adapter else None
    return MergeReport(len(source.unmerged.adapted), into or "unquantized", trained_on, kept, error)
