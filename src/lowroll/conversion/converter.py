"""The function `convert`, which takes a model through planning, calibration and writing."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from lowroll.checkpoint import Checkpoint, Inventory
from lowroll.checkpoint.adapters import adapter_files, record_merge
from lowroll.checkpoint.files import config_path, file_signatures
from lowroll.checkpoint.reader import check_before_download
from lowroll.checkpoint.writer.ignore_list import ignore_list
from lowroll.checkpoint.writer.jobs import WritePlanner
from lowroll.checkpoint.writer.shard_files import SHARD_SIZE
from lowroll.checkpoint.writer.source import open_source
from lowroll.checkpoint.writer.spec import OutputSpec, output_spec
from lowroll.compat.caveats import caveats
from lowroll.conversion.merging import open_adapter, report_merge
from lowroll.conversion.staging import Staging
from lowroll.errors import LowrollError, check_integer, short_list
from lowroll.kernels import kernel_device
from lowroll.planning import Entry, Format, Model, Plan, Precision, meta_model, read_config
from lowroll.utils.isolation import isolated, warn
from lowroll.weights import CalibratedScales
from lowroll.weights.merge_error import MergeReport


@dataclass(frozen=True)
class Conversion:
    """The result of `convert`.

    Attributes:
        path: the checkpoint's folder.
        plan: what is quantized in it, and why the rest is not.
        dialect: the dialect's name; None for `bf16`.
        activations: `none`, `dynamic`, `static` or `int8`.
        kv_format: `fp8` if it has scales for the KV cache, else `bf16`.
        shards: the names of its weight files.
        bytes_before: the size of the source's tensors.
        bytes_after: the size of the output's tensors.
        bytes_resumed: how much of that an interrupted run had written.
        calibration: lines on how well the prompts covered the model, if there were any.
        caveats: the targets that would load it wrongly. Each was also given as a warning.
        merge: if an adapter was merged, what into, and what rounding cost.
    """

    path: Path
    plan: Plan
    dialect: str | None
    activations: str
    kv_format: str
    shards: list[str]
    bytes_before: int
    bytes_after: int
    bytes_resumed: int
    calibration: list[str]
    caveats: list[str]
    merge: MergeReport | None = None


@isolated()
def convert(
    model: Model,
    out: str | os.PathLike[str],
    format: Format = "fp8_block",
    *,
    adapter: str | os.PathLike[str] | None = None,
    dialect: str | None = None,
    activations: str | None = None,
    calibration: Iterable[Any] | None = None,
    kv_format: str = "bf16",
    keep: Iterable[str] | None = None,
    overwrite: bool = False,
    shard_size: int = SHARD_SIZE,
    device: str | torch.device = "cpu",
    progress: Callable[[str, int, int | None], None] | None = None,
) -> Conversion:
    """Write a model as a checkpoint in this format, holding only a few tensors at a time.

    The folder appears complete or not at all, and the same call resumes an interrupted one.

    Args:
        model: a Hub name, a folder, or a transformers model, which PEFT may wrap. A checkpoint may
            be quantized already.
        out: the folder to make.
        format: one of those that `quantize` takes, or `bf16`, which dequantizes; or a plan.
        adapter: as for `Engine`, but merged into the source's weights in fp32 before they are
            rounded. For an adapter that is more than plain LoRA, the model must fit in memory.
        dialect: `fp8`, `modelopt`, `compressed-tensors` or `mxfp4`; the default suits the format.
        activations: what targets are told to do with inputs, as for `Engine`.
        calibration: prompts, as for `Engine.generate`, from which static and KV scales are found.
            That runs the model, so it must fit in memory. Without them, the source's scales serve.
        kv_format: `fp8` also writes scales for the KV cache.
        keep: more tensors to leave unquantized, as for `plan`.
        overwrite: replace the checkpoint at `out`.
        shard_size: the most bytes of tensors in a file, unless one tensor is larger.
        device: where to quantize: `cpu`, `cuda`, `cuda:N` or `auto`. The bytes are the same on
            each, which is why calibration always runs on the CPU.
        progress: called with a stage (`calibrating` or `writing`), the tokens or bytes that have
            just been done in it, and their total if that is known.
    """
    check_integer("shard_size", shard_size, least=1)
    device = kernel_device(device)
    precision = Precision(format, activations=activations, keep=keep, kv_format=kv_format)
    if isinstance(calibration, Iterator):  # it is read more than once
        calibration = list(calibration)
    report = progress or (lambda *_: None)
    staging = Staging(out, overwrite)

    # Bad settings and destinations are refused before any weight is downloaded or loaded.
    source_files = []
    if isinstance(model, str | os.PathLike):
        check_before_download(model, read_config(model))
    opened = None
    if adapter is not None:
        staging.check(adapter_files(adapter))
        base = meta_model(read_config(model))
        base_plan = output_spec(base, precision, dialect).plan
        opened = open_adapter(model, adapter, base_plan)
        if isinstance(model, str | os.PathLike):
            source_files = adapter_files(opened.folder)
        if opened.model is not model:
            source_files += open_source(model, base, base_plan).files
        model = opened.model
    hf_model = meta_model(read_config(model, download=True))
    spec = output_spec(hf_model, precision, dialect)
    if calibration is not None and not spec.needs_scales:
        raise LowrollError("Calibration serves only static activations or an FP8 KV cache.")
    if isinstance(model, str | os.PathLike):
        staging.check([config_path(model)])

    source = open_source(model, hf_model, spec.plan)
    unmerged = None
    if opened and opened.lora:
        source, unmerged = source.merged_with(opened.lora, spec.plan), opened.folder
    source_files += source.files
    staging.check(source_files)
    checkpoint = source.checkpoint
    inventory = checkpoint.inventory(spec.plan)
    source.check_unexpected_keys(spec.plan, inventory, hf_model)
    ignore = ignore_list(spec.plan, inventory.unexpected, spec.dialect)
    quantization_config = spec.quantization_config(ignore)
    warnings = list(caveats(spec, hf_model, quantization_config))
    for warning in warnings:
        warn(warning)

    identity = _identity(source_files, spec, quantization_config, calibration, shard_size)
    with staging.lock(identity) as record:
        if spec.needs_scales and record.scales == CalibratedScales.empty():
            if calibration is None:
                record.scales = _stored_scales(checkpoint, inventory, spec)
            else:
                record.scales, record.calibration = _calibrate(
                    model, unmerged, spec, precision, calibration, report
                )
        sums = record.update_sums
        planner = WritePlanner(checkpoint, inventory, spec, device, source.unmerged, sums)
        jobs = list(planner.jobs(record.scales))
        files, resumed = staging.write(jobs, shard_size, record, partial(report, "writing"))
        source.write_metadata(staging.folder, quantization_config)
        if opened:
            record_merge(staging.folder, opened.folder)
        staging.publish()

    return Conversion(
        path=staging.out,
        plan=spec.plan,
        dialect=spec.dialect.NAME if spec.dialect else None,
        activations=spec.activations,
        kv_format=kv_format,
        shards=list(files.sizes),
        bytes_before=sum(header.nbytes for header in checkpoint.tensors.headers.values()),
        bytes_after=files.weight_bytes,
        bytes_resumed=resumed,
        calibration=record.calibration,
        caveats=warnings,
        merge=report_merge(source, opened, sums.values(), spec.plan),
    )


def _identity(source_files: list[Path], spec: OutputSpec, *settings: object) -> str | None:
    """Hash all that the output depends on. A model in memory has no files, and so no identity."""
    if not source_files:
        return None
    versions = [version(name) for name in ("lowroll", "transformers")]
    precisions = [(e.scheme and e.scheme.fingerprint, e.activations) for e in spec.plan.entries]
    everything = [versions, file_signatures(source_files), precisions, settings]
    text = json.dumps(everything, default=lambda v: v.tolist() if hasattr(v, "tolist") else repr(v))
    return hashlib.sha256(text.encode()).hexdigest()


def _stored_scales(source: Checkpoint, inventory: Inventory, spec: OutputSpec) -> CalibratedScales:
    """Read the source's own calibrated scales, refusing if the output needs any others."""
    scales = source.scales(spec.plan)

    def has_input_scale(entry: Entry) -> bool:
        rule = inventory.by_entry[entry.name][0].rule
        # An input's scale depends on the type that it is rounded to, not on the weights.
        is_same_type = rule and entry.scheme and rule.scheme.element is entry.scheme.element
        return bool(is_same_type) and entry.group in scales.inputs

    static = (e for e in spec.plan.entries if e.scheme and e.activations == "static")
    if (spec.kv_format == "fp8" and not scales.kv) or not all(map(has_input_scale, static)):
        raise LowrollError(
            "Static activations and an FP8 KV cache need scales that this model does not store. "
            "Give prompts to calibrate on (calibration=, or --calibration FILE)."
        )
    return scales


def _calibrate(
    model: Model,
    adapter: Path | None,
    spec: OutputSpec,
    precision: Precision,
    prompts: Iterable[Any],
    report: Callable[[str, int, int | None], None],
) -> tuple[CalibratedScales, list[str]]:
    """Run the model on the prompts. Return the scales, and the report on their coverage."""
    from lowroll.engine import Engine

    engine = Engine(
        model,
        **precision.keywords,
        adapter=adapter,
        calibration=prompts,
        progress=lambda tokens: report("calibrating", tokens, None),
    )
    assert engine.calibration
    scales = engine.calibration.scales
    static = (entry for entry in spec.plan.entries if entry.activations == "static")
    if missing := [entry.name for entry in static if entry.group not in scales.inputs]:
        raise LowrollError(
            f"The source holds {short_list(missing)} unquantized, and is run as it is stored, so "
            "calibration gave them no scale. Keep them (--keep), or convert to bf16 first."
        )
    return scales, engine.calibration.report()
