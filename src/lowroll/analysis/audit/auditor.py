"""The audit from start to end. The trainer is loaded once the engines are gone."""

import gc
import platform
import time
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from rich.progress import Progress

from lowroll.analysis.audit.advice import recommend
from lowroll.analysis.audit.explanation import Subject, explain
from lowroll.analysis.audit.measures import Measured
from lowroll.analysis.audit.results import COMMON_ROLLOUTS, COMMON_TOKENS, Audit, Settings, Variant
from lowroll.analysis.audit.timing import Speed, time_in_turns
from lowroll.analysis.audit.trainer import Trainer, trainer_bytes, trainer_dtype
from lowroll.analysis.audit.verdict import prompts_needed, verdict
from lowroll.checkpoint import load_tokenizer
from lowroll.compat import plan
from lowroll.engine import Engine
from lowroll.engine.loading import is_quantized
from lowroll.errors import LowrollError, check_choice
from lowroll.kernels import KV_FORMATS
from lowroll.planning import Plan, Role, read_config, resolve_format
from lowroll.planning.plan_file import given_name
from lowroll.policy.scoring import sampled
from lowroll.rollout import Rollout, Sampling, check_samples
from lowroll.tasks import Row, encode_prompts
from lowroll.utils import memory

_CACHE_TOKENS = 16_384


def run_audit(
    settings: Settings,
    prompts: list[Row],
    calibration: list[list[int]] | None,
    folder: Path,
    progress: Progress,
    explains: bool = False,
) -> Audit:
    """Generate with each variant, then let the trainer score what they all produced.

    `folder` is where the report will go, which the recommended commands may name.
    """
    formats = dict.fromkeys(["bf16", *map(given_name, settings.formats)])
    check_samples(settings.n)
    Sampling(max_tokens=settings.max_tokens, temperature=settings.temperature, seed=settings.seed)
    if settings.temperature == 0:
        raise LowrollError("An audit measures sampling, so its temperature must be above 0.")
    check_choice("kv_format", settings.kv_format, KV_FORMATS)
    if calibration and settings.activations != "static" and settings.kv_format != "fp8":
        raise LowrollError("Calibration is for --activations static or --kv-format fp8.")
    check_unquantized(settings.model)
    encoded = encode_prompts(settings.model, prompts, settings.max_tokens, settings.raw)
    plans = {}
    for format in formats:  # so that no variant is refused after the others have run
        activations = None if format == "bf16" else settings.activations
        plans[format] = plan(settings.model, format, activations=activations, keep=settings.keep)
    layout = plans["bf16"]
    variants = _variants(list(formats), layout)
    _check_memory(settings, layout, len(variants), len(encoded))

    measured: list[Measured] = []
    common: list[Rollout] = []
    prompt_of: list[int] = []
    subjects: list[Subject] = []
    baseline: Engine | None = None
    for variant in variants:
        if baseline and not _has_room(plans[variant.format]):
            _time_alone(measured[0], baseline, common)
            baseline = None
            gc.collect()
        engine, result = _generate(variant, settings, encoded, calibration, progress)
        if not common:
            common, prompt_of = _common_rollouts(result.rollouts, settings.n)
        task = progress.add_task(f"{variant.name}: measuring", total=None)
        result.common = engine.evaluate(common)
        measured.append(result)
        if variant.format == "bf16" and len(variants) > 1:
            baseline = engine
        elif baseline and variant.router != "quantized":
            _time_together(result, measured[0], [engine, baseline], common)
        elif variant.router != "quantized":
            _time_alone(result, engine, common)
        progress.update(task, total=1, completed=1)
        if explains and variant.format != "bf16" and variant.router != "quantized":
            scales = engine.calibration.scales if engine.calibration else None
            subjects.append(Subject(variant.name, engine.plan, scales))
        del engine
        gc.collect()
    del baseline
    gc.collect()
    _score(settings.model, layout, measured, common, progress)

    lengths = [len(rollout.token_ids) for rollout in common]
    findings = [result.finding(lengths, prompt_of) for result in measured]
    comparisons = [result.against(measured[0], prompt_of) for result in measured[1:]]
    by_variant = {result.variant: result for result in measured}
    comparisons += [
        result.against(by_variant[replace(result.variant, router="kept")], prompt_of)
        for result in measured
        if result.variant.router == "quantized"
    ]
    tokenizer = load_tokenizer(settings.model)
    assert tokenizer is not None
    compared = len(set(prompt_of))
    return Audit(
        settings=settings,
        prompts=len(prompts),
        common_tokens=sum(lengths),
        environment={
            "trainer_dtype": str(trainer_dtype()).removeprefix("torch."),
            "machine": platform.machine(),
            "threads": torch.get_num_threads(),
            **{name: version(name) for name in ("lowroll", "torch", "transformers")},
        },
        example_prompt=tokenizer.decode(encoded[0], clean_up_tokenization_spaces=False),
        variants=findings,
        comparisons=comparisons,
        explanations=[
            explain(settings, subject, common, prompt_of, tokenizer, progress)
            for subject in subjects
        ],
        verdict=verdict(findings, comparisons, compared),
        prompts_needed=prompts_needed(findings, comparisons, compared),
        recommendation=recommend(settings, findings, compared, folder),
    )


def check_unquantized(model: str) -> None:
    if is_quantized(model, read_config(model)):
        raise LowrollError(
            f"{model} is already quantized. An audit needs the model that is trained."
        )


def _variants(formats: list[str], layout: Plan) -> list[Variant]:
    if not any(entry.role is Role.ROUTER for entry in layout.entries):
        return [Variant(format, None) for format in formats]
    both = [
        Variant(format, router)
        for format in formats[1:]
        for router in ("quantized", "kept")
        if router == "kept" or isinstance(resolve_format(format), str)  # a plan settles that itself
    ]
    return [Variant("bf16", "kept"), *both]


def _check_memory(settings: Settings, layout: Plan, variants: int, prompts: int) -> None:
    tokens = min(COMMON_TOKENS, prompts * settings.n * settings.max_tokens)
    distributions = 4 * tokens * read_config(settings.model).get_text_config().vocab_size * variants
    memory.require(
        trainer_bytes(layout) + distributions,
        f"the audit, whose trainer holds {settings.model} in {trainer_dtype()},",
        "Close other programs, or audit a smaller model of the same family.",
    )


def _has_room(layout: Plan) -> bool:
    """Whether an engine, with a generous share for its cache, fits beside what is held now."""
    return memory.available() >= 2 * layout.bytes_after + 2**31


def _time_alone(result: Measured, engine: Engine, common: list[Rollout]) -> None:
    result.speed = result.speed or Speed(time_in_turns([engine], common)[0], [])


def _time_together(
    result: Measured, baseline: Measured, engines: list[Engine], common: list[Rollout]
) -> None:
    """BF16 collects its timings from beside every format."""
    result.speed = Speed(*time_in_turns(engines, common))
    earlier = baseline.speed.timings if baseline.speed else []
    baseline.speed = Speed(earlier + result.speed.baseline, [])


def _generate(
    variant: Variant,
    settings: Settings,
    prompts: list[list[int]],
    calibration: list[list[int]] | None,
    progress: Progress,
) -> tuple[Engine, Measured]:
    quantized = variant.format != "bf16"
    calibration = calibration if quantized else None
    tokens = sum(map(len, calibration)) if calibration else None
    task = progress.add_task(f"{variant.name}: loading", total=tokens)
    engine = Engine(
        settings.model,
        variant.format,
        activations=settings.activations if quantized else None,
        kv_format=settings.kv_format if quantized else "bf16",
        calibration=calibration,
        progress=partial(progress.advance, task),
        keep=settings.keep,
        quantize_router=variant.router == "quantized",
        kv_cache_tokens=max(_CACHE_TOKENS, max(map(len, prompts)) + settings.max_tokens),
    )
    engine.generate([[0]], max_tokens=1)  # so that no kernel is compiled on the clock
    total = len(prompts) * settings.n * settings.max_tokens
    progress.reset(task, description=f"{variant.name}: rollouts", total=total)
    start = time.perf_counter()
    rollouts = engine.generate(
        prompts,
        n=settings.n,
        max_tokens=settings.max_tokens,
        temperature=settings.temperature,
        seed=settings.seed,
        progress=partial(progress.advance, task),
    )
    seconds = time.perf_counter() - start
    report = engine.calibration.report() if engine.calibration else []
    return engine, Measured(variant, rollouts, seconds, engine.weight_bytes, report)


def _common_rollouts(rollouts: list[Rollout], n: int) -> tuple[list[Rollout], list[int]]:
    """BF16's samples, up to COMMON_TOKENS spread evenly over them, and the prompt of each."""
    # Where there are too many, every prompt's first sample is worth more than any second one.
    chosen = sorted(range(len(rollouts)), key=lambda index: index % n)[:COMMON_ROLLOUTS]
    chosen.sort()
    share = COMMON_TOKENS // len(chosen)
    common = [
        replace(r, token_ids=r.token_ids[:share], logprobs=r.logprobs[:share], experts=None)
        for r in (rollouts[index] for index in chosen)
    ]
    return common, [index // n for index in chosen]


def _score(
    model: str, layout: Plan, measured: list[Measured], common: list[Rollout], progress: Progress
) -> None:
    """Score each distinct sequence once. Variants share a seed, so some samples coincide."""
    task = progress.add_task("trainer: loading", total=None)
    trainer = Trainer(model, layout)
    own = [rollout for result in measured for rollout in result.rollouts]
    pending = {_key(rollout): rollout for rollout in own}
    total = len(common) + len(pending.keys() - set(map(_key, common)))
    progress.update(task, description="trainer: scoring", total=total)

    scores = {}
    for rollout, evaluation in zip(common, trainer.evaluate(common), strict=True):
        for result in measured:
            result.compare_next(evaluation)
        scores[_key(rollout)] = sampled(evaluation[0], rollout)
        progress.advance(task)
    rest = sorted((r for key, r in pending.items() if key not in scores), key=_length)
    for rollout, (logprobs, _) in zip(rest, trainer.evaluate(rest), strict=True):
        scores[_key(rollout)] = sampled(logprobs, rollout)
        progress.advance(task)
    for result in measured:
        result.trainer_logprobs = [scores[_key(rollout)] for rollout in result.rollouts]


def _key(rollout: Rollout) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(rollout.prompt_ids), tuple(rollout.token_ids)


def _length(rollout: Rollout) -> int:
    return len(rollout.fed_ids)
