"""An audit from start to end. The trainer is loaded once the engines are gone."""

import gc
import platform
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lowroll.analysis.audit.advice import recommend
from lowroll.analysis.audit.checkpoint import AuditedCheckpoint, check_unquantized
from lowroll.analysis.audit.explanation import explain
from lowroll.analysis.audit.results import (
    COMMON_ROLLOUTS,
    COMMON_TOKENS,
    AuditResult,
    AuditSettings,
    Speed,
)
from lowroll.analysis.audit.timing import compare_speeds, time_in_turns
from lowroll.analysis.audit.trainer import (
    ReferenceTrainer,
    trainer_bytes,
    trainer_dtype,
)
from lowroll.analysis.audit.variant_run import CommonRollouts, Variant, VariantRun
from lowroll.analysis.audit.verdict import describe_checkpoint, prompts_needed, verdict
from lowroll.checkpoint import load_tokenizer
from lowroll.compat import checked_plan
from lowroll.engine import Engine
from lowroll.engine.loading import is_quantized
from lowroll.errors import LowrollError, check_choice
from lowroll.kernels import KV_FORMATS, kernel_device
from lowroll.planning import Plan, Role, needs_calibration, read_config, resolve_format
from lowroll.planning.plan_file import format_label
from lowroll.policy.scoring import gather_sampled
from lowroll.rollout import Rollout, Sampling, check_num_samples
from lowroll.tasks import Row, encode_prompts
from lowroll.utils import memory
from lowroll.utils.devices import device_name
from lowroll.utils.progress import Progress

_KV_CACHE_TOKENS = 16_384


class _Load(NamedTuple):
    """A variant, its plan, and the model and the options that `Engine` loads it with."""

    variant: Variant
    plan: Plan
    model: str
    options: dict[str, Any]


def run_audit(
    settings: AuditSettings,
    prompts: list[Row],
    calibration: list[list[int]] | None,
    folder: Path,
    progress: Progress,
    explains: bool = False,
) -> AuditResult:
    """Generate with each variant, then let the trainer score what they all produced.

    `folder` is where the report will go, which the recommended commands may name.
    """
    device = kernel_device(settings.device)
    settings = replace(settings, device=device_name(settings.device))
    formats = dict.fromkeys(["bf16", *map(format_label, settings.formats)])
    _check_settings(settings, calibration)
    checkpoint = AuditedCheckpoint(settings.model, settings.against) if settings.against else None
    prompt_ids = encode_prompts(settings.source, prompts, settings.max_tokens, settings.raw)
    # All are planned first, so that no variant is refused after others have run.
    plans = {
        format: checked_plan(settings.source, settings.precision(format)) for format in formats
    }
    variants = _variants(plans)
    _check_memory(settings, plans["bf16"], len(variants) + bool(checkpoint), len(prompts), device)
    loads = [_made_from_source(settings, each, plans[each.format]) for each in variants]
    compared = checkpoint.compare(progress) if checkpoint else None
    if checkpoint:
        variant = Variant(checkpoint.plan.format, "stored")
        options = {"kv_format": checkpoint.kv_format, "tokenizer": load_tokenizer(settings.source)}
        loads.insert(1, _Load(variant, checkpoint.plan, checkpoint.location, options))

    runs, common = _run_engines(settings, loads, prompt_ids, calibration, progress)
    gc.collect()
    _run_trainer(settings.source, runs, common.rollouts, device, progress)

    results = [run.result(common) for run in runs]
    kept = {run.variant.format: run for run in runs[1:] if run.variant.router in ("kept", None)}
    comparisons = [run.ratios_to(runs[0], common) for run in runs[1:]]
    for run in runs:  # A quantized router, or a checkpoint, is also compared with its format's.
        if run.variant.router in ("quantized", "stored") and run.variant.format in kept:
            comparisons.append(run.ratios_to(kept[run.variant.format], common))
    tokenizer = load_tokenizer(settings.source)
    assert tokenizer is not None
    explanations = []
    for run in runs[1:] if explains else []:
        if run.variant.router != "quantized":
            stored = checkpoint if run.variant.router == "stored" else None
            explanations.append(explain(settings, run, common, tokenizer, progress, stored))
    opening = describe_checkpoint(settings, compared) if compared else []
    recipe = checkpoint.recipe if checkpoint else None
    common_prompts = len(set(common.prompt_indices))
    return AuditResult(
        settings=settings,
        prompts=len(prompts),
        common_tokens=sum(common.lengths),
        environment={
            "trainer_dtype": str(trainer_dtype(device)).removeprefix("torch."),
            "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
            "machine": platform.machine(),
            "threads": torch.get_num_threads(),
            **{name: version(name) for name in ("lowroll", "torch", "transformers")},
        },
        example_prompt=tokenizer.decode(prompt_ids[0], clean_up_tokenization_spaces=False),
        variants=results,
        comparisons=comparisons,
        explanations=explanations,
        verdict=opening + verdict(results, comparisons, common_prompts),
        prompts_needed=prompts_needed(results, comparisons, common_prompts),
        recommendation=recommend(settings, results, common_prompts, folder, compared, recipe),
        checkpoint=compared,
    )


def _check_settings(settings: AuditSettings, calibration: list[list[int]] | None) -> None:
    check_num_samples(settings.n)
    Sampling(max_tokens=settings.max_tokens, temperature=settings.temperature, seed=settings.seed)
    if settings.temperature == 0:
        raise LowrollError("An audit measures sampling, so its temperature must be above 0.")
    check_choice("kv_format", settings.kv_format, KV_FORMATS)
    if calibration and not needs_calibration(settings.activations, settings.kv_format):
        raise LowrollError("Calibration is for --activations static or --kv-format fp8.")
    if settings.quantize_head and set(settings.formats) <= {"bf16"}:
        raise LowrollError(
            "--quantize-head applies to a --format other than bf16, which is the baseline. To "
            "audit the head alone, give the file from `lowroll plan --format bf16 --quantize-head "
            "--out FILE.json` as the --format."
        )
    if not settings.against:
        check_unquantized(settings.model)
        return
    is_adjusted = settings.activations or settings.keep or settings.kv_format != "bf16"
    if is_adjusted and not settings.formats:
        raise LowrollError(
            "A checkpoint is audited as it is stored. --activations, --keep and --kv-format apply "
            "to a --format that is made from its source, and none was given."
        )
    lacks_scales = needs_calibration(settings.activations, settings.kv_format) and not calibration
    if lacks_scales and is_quantized(settings.source, read_config(settings.source)):
        raise LowrollError("Static scales for a source that is quantized need --calibration FILE.")


def _check_memory(
    settings: AuditSettings, plan: Plan, variants: int, prompts: int, device: torch.device
) -> None:
    """Refuse unless the trainer fits on the device, and the distributions on the host."""
    tokens = min(COMMON_TOKENS, prompts * settings.n * settings.max_tokens)
    logprob_bytes = (
        4 * tokens * read_config(settings.source).get_text_config().vocab_size * variants
    )
    is_host = device.type == "cpu"
    memory.require(
        trainer_bytes(plan, device) + (logprob_bytes if is_host else 0),
        f"the audit, whose trainer holds {settings.source} in {trainer_dtype(device)},",
        "Close other programs, or audit a smaller model of the same family.",
        device,
    )
    memory.require(logprob_bytes, f"the distributions of {tokens:,} tokens", "Lower --limit.")


def _variants(plans: dict[str, Plan]) -> list[Variant]:
    """List the formats in order. In an MoE, each also gets a variant with quantized routers."""
    if not any(entry.role is Role.ROUTER for entry in plans["bf16"].entries):
        return [Variant(format, None) for format in plans]
    variants = []
    for format in plans:
        is_plan_file = not isinstance(resolve_format(format), str)  # It settles the routers itself.
        if format != "bf16" and not is_plan_file:
            variants.append(Variant(format, "quantized"))
        variants.append(Variant(format, "kept"))
    return variants


def _made_from_source(settings: AuditSettings, variant: Variant, plan: Plan) -> _Load:
    precision = settings.precision(variant.format)
    options = replace(precision, quantize_router=variant.router == "quantized").keywords
    return _Load(variant, plan, settings.source, options)


def _run_engines(
    settings: AuditSettings,
    loads: list[_Load],
    prompts: list[list[int]],
    calibration: list[list[int]] | None,
    progress: Progress,
) -> tuple[list[VariantRun], CommonRollouts]:
    """Sample, evaluate and time each variant. BF16's engine stays for timings while it fits."""
    baseline_engine: Engine | None
    baseline_engine, baseline = _generate(loads[0], settings, prompts, None, progress)
    common = _common_rollouts(baseline.rollouts, settings.n)
    baseline.evaluations = baseline_engine.evaluate(common.rollouts)
    if len(loads) == 1:
        _time_alone(baseline, baseline_engine, common)
    runs = [baseline]
    for load in loads[1:]:
        variant = load.variant
        needed = 2 * load.plan.bytes_after + 2**31  # with a generous KV cache
        if baseline_engine and memory.available_on(baseline_engine.device) < needed:
            _time_alone(baseline, baseline_engine, common)
            baseline_engine = None
            gc.collect()
        own_calibration = None if variant.router == "stored" else calibration
        engine, run = _generate(load, settings, prompts, own_calibration, progress)
        run.evaluations = engine.evaluate(common.rollouts)
        if variant.router != "quantized" and baseline_engine:
            own, beside = time_in_turns([engine, baseline_engine], common.rollouts)
            run.speed = compare_speeds(own, beside)
            baseline.speed = Speed(baseline.speed.timings + beside if baseline.speed else beside)
        elif variant.router != "quantized":
            _time_alone(run, engine, common)
        runs.append(run)
        del engine
        gc.collect()
    return runs, common


def _time_alone(run: VariantRun, engine: Engine, common: CommonRollouts) -> None:
    run.speed = run.speed or Speed(time_in_turns([engine], common.rollouts)[0])


def _generate(
    load: _Load,
    settings: AuditSettings,
    prompts: list[list[int]],
    calibration: list[list[int]] | None,
    progress: Progress,
) -> tuple[Engine, VariantRun]:
    """Start a variant's engine, and sample its own rollouts."""
    variant = load.variant
    progress.begin(f"{variant.name}: loading", sum(map(len, calibration)) if calibration else None)
    engine = Engine(
        load.model,
        **load.options,
        calibration=calibration,
        progress=progress.advance,
        device=settings.device,
        kv_cache_tokens=max(_KV_CACHE_TOKENS, max(map(len, prompts)) + settings.max_tokens),
    )
    engine.generate([[0]], max_tokens=1)  # so that no kernel is compiled on the clock
    progress.begin(f"{variant.name}: rollouts", len(prompts) * settings.n * settings.max_tokens)
    start = time.perf_counter()
    rollouts = engine.generate(
        prompts,
        n=settings.n,
        max_tokens=settings.max_tokens,
        temperature=settings.temperature,
        seed=settings.seed,
        progress=progress.advance,
    )
    seconds = time.perf_counter() - start
    progress.begin(f"{variant.name}: measuring")
    run = VariantRun(
        variant, engine.plan, engine.calibration, engine.weight_bytes, rollouts, seconds
    )
    return engine, run


def _common_rollouts(rollouts: list[Rollout], n: int) -> CommonRollouts:
    """Take up to COMMON_TOKENS from BF16's samples, the same number from the start of each."""
    # Where there are too many, every prompt's first sample is worth more than any second one.
    by_sample = sorted(range(len(rollouts)), key=lambda index: index % n)
    chosen = sorted(by_sample[:COMMON_ROLLOUTS])
    length = COMMON_TOKENS // len(chosen)
    truncated = [
        replace(r, token_ids=r.token_ids[:length], logprobs=r.logprobs[:length], experts=None)
        for r in (rollouts[index] for index in chosen)
    ]
    return CommonRollouts(truncated, [index // n for index in chosen])


def _run_trainer(
    model: str,
    runs: list[VariantRun],
    common: list[Rollout],
    device: torch.device,
    progress: Progress,
) -> None:
    """Score each distinct sequence once. Variants share a seed, so some samples coincide."""
    progress.begin("trainer: loading")
    trainer = ReferenceTrainer(model, runs[0].plan, device)
    distinct = {_tokens_of(rollout): rollout for run in runs for rollout in run.rollouts}
    for rollout in common:
        distinct.pop(_tokens_of(rollout), None)
    others = sorted(distinct.values(), key=lambda rollout: len(rollout.fed_ids))

    progress.begin("trainer: scoring", len(common) + len(others))
    scores = {}
    for rollout, (logprobs, experts) in zip(common, trainer.evaluate(common), strict=True):
        for run in runs:
            run.compare_next(logprobs, experts)
        scores[_tokens_of(rollout)] = gather_sampled(logprobs, rollout)
        progress.advance()
    for rollout, (logprobs, _) in zip(others, trainer.evaluate(others), strict=True):
        scores[_tokens_of(rollout)] = gather_sampled(logprobs, rollout)
        progress.advance()
    for run in runs:
        run.trainer_logprobs = [scores[_tokens_of(rollout)] for rollout in run.rollouts]


def _tokens_of(rollout: Rollout) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(rollout.prompt_ids), tuple(rollout.token_ids)
