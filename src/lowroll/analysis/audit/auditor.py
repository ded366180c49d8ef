"""An audit from start to end. The trainer is loaded once the engines are gone."""

import gc
import platform
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import torch

from lowroll.analysis.audit.advice import recommend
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
    check_unquantized,
    trainer_bytes,
    trainer_dtype,
)
from lowroll.analysis.audit.variant_run import CommonRollouts, Variant, VariantRun
from lowroll.analysis.audit.verdict import prompts_needed, verdict
from lowroll.checkpoint import load_tokenizer
from lowroll.compat import checked_plan
from lowroll.engine import Engine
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
    prompt_ids = encode_prompts(settings.model, prompts, settings.max_tokens, settings.raw)
    # All are planned first, so that no variant is refused after others have run.
    plans = {format: checked_plan(settings.model, settings.precision(format)) for format in formats}
    variants = _variants(plans)
    _check_memory(settings, plans["bf16"], len(variants), len(prompts), device)

    runs, common = _run_engines(settings, variants, plans, prompt_ids, calibration, progress)
    gc.collect()
    _run_trainer(settings.model, runs, common.rollouts, device, progress)

    results = [run.result(common) for run in runs]
    kept = {run.variant.format: run for run in runs[1:] if run.variant.router != "quantized"}
    comparisons = [run.ratios_to(runs[0], common) for run in runs[1:]]
    for run in runs:  # A quantized router is also compared with its format's kept one.
        if run.variant.router == "quantized":
            comparisons.append(run.ratios_to(kept[run.variant.format], common))
    tokenizer = load_tokenizer(settings.model)
    assert tokenizer is not None
    explained = kept.values() if explains else []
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
        explanations=[explain(settings, run, common, tokenizer, progress) for run in explained],
        verdict=verdict(results, comparisons, common_prompts),
        prompts_needed=prompts_needed(results, comparisons, common_prompts),
        recommendation=recommend(settings, results, common_prompts, folder),
    )


def _check_settings(settings: AuditSettings, calibration: list[list[int]] | None) -> None:
    check_num_samples(settings.n)
    Sampling(max_tokens=settings.max_tokens, temperature=settings.temperature, seed=settings.seed)
    if settings.temperature == 0:
        raise LowrollError("An audit measures sampling, so its temperature must be above 0.")
    check_choice("kv_format", settings.kv_format, KV_FORMATS)
    if calibration and not needs_calibration(settings.activations, settings.kv_format):
        raise LowrollError("Calibration is for --activations static or --kv-format fp8.")
    check_unquantized(settings.model)


def _check_memory(
    settings: AuditSettings, plan: Plan, variants: int, prompts: int, device: torch.device
) -> None:
    """Refuse unless the trainer fits on the device, and the distributions on the host."""
    tokens = min(COMMON_TOKENS, prompts * settings.n * settings.max_tokens)
    logprob_bytes = 4 * tokens * read_config(settings.model).get_text_config().vocab_size * variants
    is_host = device.type == "cpu"
    memory.require(
        trainer_bytes(plan, device) + (logprob_bytes if is_host else 0),
        f"the audit, whose trainer holds {settings.model} in {trainer_dtype(device)},",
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


def _run_engines(
    settings: AuditSettings,
    variants: list[Variant],
    plans: dict[str, Plan],
    prompts: list[list[int]],
    calibration: list[list[int]] | None,
    progress: Progress,
) -> tuple[list[VariantRun], CommonRollouts]:
    """Sample, evaluate and time each variant. BF16's engine stays for timings while it fits."""
    baseline_engine: Engine | None
    baseline_engine, baseline = _generate(variants[0], settings, prompts, None, progress)
    common = _common_rollouts(baseline.rollouts, settings.n)
    baseline.evaluations = baseline_engine.evaluate(common.rollouts)
    if len(variants) == 1:
        _time_alone(baseline, baseline_engine, common)
    runs = [baseline]
    for variant in variants[1:]:
        needed = 2 * plans[variant.format].bytes_after + 2**31  # with a generous KV cache
        if baseline_engine and memory.available_on(baseline_engine.device) < needed:
            _time_alone(baseline, baseline_engine, common)
            baseline_engine = None
            gc.collect()
        engine, run = _generate(variant, settings, prompts, calibration, progress)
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
    variant: Variant,
    settings: AuditSettings,
    prompts: list[list[int]],
    calibration: list[list[int]] | None,
    progress: Progress,
) -> tuple[Engine, VariantRun]:
    """Start a variant's engine, and sample its own rollouts."""
    precision = settings.precision(variant.format)
    progress.begin(f"{variant.name}: loading", sum(map(len, calibration)) if calibration else None)
    engine = Engine(
        settings.model,
        **replace(precision, quantize_router=variant.router == "quantized").keywords,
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
