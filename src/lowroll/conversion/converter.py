"""`lowroll.convert`."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lowroll.checkpoint import Checkpoint
from lowroll.checkpoint.adapters import adapter_files, with_adapter
from lowroll.checkpoint.files import identity_of
from lowroll.checkpoint.writer.companions import download_companions
from lowroll.checkpoint.writer.ignore_list import ignore_list
from lowroll.checkpoint.writer.jobs import WriteJobs
from lowroll.checkpoint.writer.shard_files import SHARD_SIZE, ShardFiles
from lowroll.checkpoint.writer.source import ConversionSource, files_of, open_source
from lowroll.checkpoint.writer.spec import OutputSpec, output_spec
from lowroll.checkpoint.writer.unexpected_keys import check_strays
from lowroll.compat.caveats import caveats
from lowroll.conversion.calibrating import calibrate, needs_scales, stored_scales
from lowroll.conversion.staging import Staging
from lowroll.conversion.writing import write
from lowroll.errors import LowrollError, check_integer
from lowroll.kernels import select_backend
from lowroll.planning import Format, Model, Plan, Precision, fetch, meta_model, read_config
from lowroll.utils.isolation import isolated, warn
from lowroll.weights import CalibratedScales

Progress = Callable[[str, int, int | None], None]
_KEEP_THE_ADAPTER = (
    "To keep all of it, use the base model with the adapter, or quantize those tensors."
)


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote.

    Attributes:
        path: the checkpoint's folder.
        plan: what is quantized in it, and why the rest is not.
        dialect: None for `bf16`.
        activations: `none`, `dynamic` or `static`.
        kv_format: `fp8` if it has scales for the KV cache, else `bf16`.
        shards: the names of its weight files.
        bytes_before: the size of the source's tensors.
        bytes_after: that of its own.
        bytes_resumed: how much of that an interrupted run had written.
        calibration: lines on how well the prompts covered the model, if there were any.
        caveats: the readers that would load it wrongly. Each was also given as a warning.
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
    progress: Progress | None = None,
) -> Conversion:
    """Write a model as a checkpoint in this format, holding only a few tensors at a time.

    The folder appears complete or not at all, and the same call resumes an interrupted one.

    Args:
        model: a Hub name, a folder, or a transformers model, which PEFT may wrap. A checkpoint may
            be quantized already.
        out: the folder to make.
        format: one of those that `quantize` takes, or `bf16`, which dequantizes; or a plan.
        adapter: a folder to merge in first, as for `Engine`. The model must then fit in memory.
        dialect: `fp8`, `modelopt`, `compressed-tensors` or `mxfp4`; the default suits the format.
        activations: what readers are told to do with inputs: `none`, `dynamic` or `static`.
        calibration: prompts, as for `Engine.generate`, from which static and KV scales are found.
            That runs the model, so it must fit in memory. Without them, the source's scales serve.
        kv_format: `fp8` also writes scales for the KV cache.
        keep: more tensors to leave unquantized, as for `plan`.
        overwrite: replace the checkpoint at `out`.
        shard_size: the most bytes of tensors in a file, unless one tensor is larger.
        progress: called with a stage (`calibrating` or `writing`), the tokens or bytes that have
            just been done in it, and their total if that is known.
    """
    check_integer("shard_size", shard_size, least=1)
    precision = Precision(format, activations=activations, keep=keep, kv_format=kv_format)
    if isinstance(calibration, Iterator):  # it is read more than once
        calibration = list(calibration)
    report = progress or (lambda *_: None)
    staging, files = Staging(out, overwrite), None
    if adapter is not None:
        staging.check(files := adapter_files(adapter))
        # Bad settings are refused before the model is loaded.
        output_spec(meta_model(read_config(model)), precision, dialect)
        base, model = model, with_adapter(model, adapter)
        assert isinstance(base, str | os.PathLike)
        download_companions(base)
        files += files_of(base, Checkpoint(base))
    hf_model = meta_model(read_config(model, download=True))
    target = output_spec(hf_model, precision, dialect)
    if calibration is not None and not needs_scales(target):
        raise LowrollError("Calibration serves only static activations or an FP8 KV cache.")
    if isinstance(model, str | os.PathLike):  # before anything is downloaded
        staging.check(filter(None, [fetch(model, "config.json")]))
    source = open_source(model, hf_model, target.plan)
    source = source if files is None else replace(source, files=files)
    staging.check(source.files)
    checkpoint, inventory = source.checkpoint, source.checkpoint.inventory(target.plan)
    check_strays(checkpoint, inventory, hf_model)
    declared = target.declare(ignore_list(target.plan, inventory.strays))
    for caveat in (cautions := list(caveats(target, hf_model, declared))):
        warn(caveat)

    with staging.held(_identity(source, target, declared, calibration, shard_size)) as record:
        if needs_scales(target) and record.scales == CalibratedScales():
            scales = stored_scales(checkpoint, inventory, target) if calibration is None else None
            if scales is None:
                scales, record.calibration = calibrate(
                    model, target, precision, calibration, lambda n: report("calibrating", n, None)
                )
            record.scales = scales
        jobs = list(WriteJobs(checkpoint, inventory, target, record.scales, select_backend("cpu")))
        shards = ShardFiles((header for job in jobs for header in job.headers), shard_size)
        resumed = write(jobs, shards, staging, record, partial(report, "writing"))
        source.write_beside_weights(staging.folder, declared)
        staging.publish()
    source.warn_of_rounding(target.plan, _KEEP_THE_ADAPTER)

    return Conversion(
        path=staging.out,
        plan=target.plan,
        dialect=target.dialect.NAME if target.dialect else None,
        activations=target.activations,
        kv_format=kv_format,
        shards=list(shards.sizes),
        bytes_before=sum(header.nbytes for header in checkpoint.tensors.headers.values()),
        bytes_after=shards.weight_bytes,
        bytes_resumed=resumed,
        calibration=record.calibration,
        caveats=cautions,
    )


def _identity(source: ConversionSource, target: OutputSpec, *settings: object) -> str | None:
    """A digest of all that the output depends on; None for a model in memory."""
    if not (files := identity_of(source.files)):
        return None
    versions = [version(name) for name in ("lowroll", "transformers")]
    precisions = [(e.scheme and e.scheme.fingerprint, e.activations) for e in target.plan.entries]
    everything = [versions, files, precisions, settings]
    text = json.dumps(everything, default=lambda v: v.tolist() if hasattr(v, "tolist") else repr(v))
    return hashlib.sha256(text.encode()).hexdigest()
