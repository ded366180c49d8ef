"""The rule that picks a format and a way to handle its mismatch. docs/audit.md gives its grounds.

It reads only the full-vocabulary KL on the common tokens, at the top of its interval. Figures from
a variant's own samples, such as `chi2_token`, can hang on one token.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lowroll.analysis.audit import commands
from lowroll.analysis.audit.checkpoint import Recipe
from lowroll.analysis.audit.results import (
    CHECKPOINT_PLAN,
    AuditSettings,
    CheckpointResult,
    Recommendation,
    VariantResult,
)
from lowroll.analysis.statistics import Estimate, ratio_of_sums
from lowroll.formats import scheme_for
from lowroll.planning import needs_calibration, resolve_format

TIS_KL = 0.01
"""The largest KL per token for which truncated importance sampling is enough."""
SEARCH_KL = 0.03
"""The largest KL per token for which a searched plan is worth its bytes."""
_SIMILAR_SIZE = 1.1  # Formats within this factor in bytes are chosen between by their KL.
# The handlings, from the least correction to the most.
_SUMMARIES = {
    "tis": "{} with truncated importance sampling (TIS)",
    "plan": "a plan searched from {}, with truncated importance sampling (TIS)",
    "exact": "{} in exact mode",
}
_FROM_A_PLAN = "a search cannot start from a plan"
_EXACT = (
    "Exact mode trains on the engine's own arithmetic, so that no mismatch is left. It needs "
    "lowroll's engine, and wins back no accuracy that the format loses."
)
_WITHOUT_EXACT = (
    "On another engine, lower the KL with a plan from `lowroll plan --max-bytes`. Do not rely on "
    "TIS alone: on a small MoE at a KL of 0.12, it learned less than no correction did."
)
_MADE_ANEW = (
    "Training starts from the source, and quantizes it anew in the checkpoint's formats, with the "
    "routers kept and with scales of its own."
)
_OTHER_WEIGHTS = (
    "The checkpoint holds other weights than its source would give, so this is only the safe "
    "choice. Name the right source, or add --format to measure a format made from this one."
)
_INT8_FOR_FP8 = (
    "On a CPU, int8 is usually faster than FP8, with a far lower KL in about the same memory: add "
    "--format int8 to compare them."
)
_INT8_INPUTS = (
    "On a CPU, 4-bit weights usually run faster with INT8 inputs, which add little KL: audit again "
    "with --activations int8."
)
_CHANNEL_ON_SERVERS = (
    "The W8A8 that vLLM and SGLang run on a GPU is int8_channel: add --format int8_channel to "
    "compare them."
)


class _Training(NamedTuple):
    """The format and the settings that train as a variant runs, and any obstacle to a search."""

    format: str
    settings: AuditSettings
    obstacle: str | None


def _upper_bound(kl: Estimate) -> float:
    """Return the top of a KL's interval, which is infinite if it has none."""
    return math.inf if kl.high is None else kl.high


def handling_for(kl: float) -> str:
    """Name the handling that suits a KL."""
    if kl > SEARCH_KL:
        return "exact"
    return "plan" if kl > TIS_KL else "tis"


def recommend(
    settings: AuditSettings,
    variants: list[VariantResult],
    prompts: int,
    folder: Path,
    checkpoint: CheckpointResult | None = None,
    recipe: Recipe | None = None,
) -> Recommendation:
    """Choose among the variants, the first of which is BF16. Plans go into `folder`.

    If one is a quantized checkpoint, `checkpoint` and `recipe` describe it.
    """
    baseline = variants[0]
    candidates = [each for each in variants[1:] if each.router != "quantized"] or [baseline]
    # Training cannot make other weights from the source, so their KL says nothing about it.
    is_foreign = bool(checkpoint and checkpoint.changed_weights)
    if is_foreign:
        candidates = [each for each in candidates if each.router != "stored"] or candidates

    def training_for(variant: VariantResult) -> _Training:
        if recipe is None or variant.router != "stored":
            own = replace(settings, activations=settings.precision(variant.format).activations)
            return _Training(variant.format, own, _obstacle(own, variant, baseline))
        own = replace(
            settings,
            activations=recipe.activations,
            keep=(),
            quantize_head=False,
            kv_format=recipe.kv_format,
        )
        obstacle = _obstacle(own, variant, baseline) if recipe.format else _FROM_A_PLAN
        return _Training(recipe.format or str(folder / CHECKPOINT_PLAN), own, obstacle)

    def handling_of(variant: VariantResult) -> str:
        if is_foreign and variant.router == "stored":
            return "exact"
        handling = handling_for(_upper_bound(variant.full_kl))
        return "exact" if handling == "plan" and training_for(variant).obstacle else handling

    handling = min(map(handling_of, candidates), key=list(_SUMMARIES).index)
    chosen = _smallest([each for each in candidates if handling_of(each) == handling])
    training = training_for(chosen)
    is_stored = chosen.router == "stored"
    sentences = [_reason(chosen, handling, training.obstacle, prompts)]
    if is_stored:
        sentences = [_OTHER_WEIGHTS, _EXACT] if is_foreign else [*sentences, _MADE_ANEW]
    if len(candidates) > 1:
        sentences.append(
            "No other format here needs less correction."
            if _upper_bound(chosen.full_kl) < math.inf
            else "It is among the smallest formats here."
        )
    if chosen.speed and chosen.speed.ratio and max(chosen.speed.ratios) < 1:
        sentences.append("On this machine it saves memory, but bf16 is faster.")
    if not is_stored and (hint := _faster_choice(settings, chosen.format)):
        sentences.append(hint)
    is_decoded = bool(checkpoint and checkpoint.source_format)
    name = f"the checkpoint's {chosen.format}" if is_stored else chosen.format
    return Recommendation(
        format=training.format,
        handling=handling,
        summary=_SUMMARIES[handling].format(name),
        reason=" ".join(sentences),
        commands=_commands(training, handling, folder, is_decoded),
        note=(
            "Before training, write your reward in reward.py as reward(prompt, text, answer), or "
            "change task.reward. If the file has answers, name them by task.answer_column."
            if settings.prompt_file
            else "This trains on GSM8K. For your own task, replace task.name with "
            "task.prompts=FILE and task.reward=FILE.py:FUNCTION."
        ),
        plan=recipe.plan if is_stored and recipe and not recipe.format else None,
    )


def _faster_choice(settings: AuditSettings, format: str) -> str | None:
    """Point to what runs faster than a format on the audit's device, unless it was audited too."""
    resolved = resolve_format(format)
    if not isinstance(resolved, str) or not (scheme := scheme_for(resolved)):
        return None
    if settings.device != "cpu":
        is_unserved = format == "int8" and "int8_channel" not in settings.formats
        return _CHANNEL_ON_SERVERS if is_unserved else None
    if scheme.is_fp8 and "int8" not in settings.formats:
        return _INT8_FOR_FP8
    has_float_inputs = settings.precision(format).activations in (None, "none")
    return _INT8_INPUTS if scheme.bits == 4 and has_float_inputs else None


def _commands(training: _Training, handling: str, folder: Path, is_decoded: bool) -> list[str]:
    """List the commands that train the source, which is first converted if it `is_decoded`."""
    source = training.settings.source
    model = str(folder / "source-bf16") if is_decoded else source
    settings = replace(training.settings, model=model, against=None)
    lines = [commands.decode_command(source, model)] if is_decoded else []
    if handling != "plan":
        return [*lines, commands.train_command(settings, training.format, handling)]
    plan = str(folder / "plan.json")
    return [
        *lines,
        commands.search_command(settings, training.format, TIS_KL, plan),
        commands.train_command(settings, plan, "tis", is_searched=True),
    ]


def _obstacle(
    settings: AuditSettings, variant: VariantResult, baseline: VariantResult
) -> str | None:
    """Say why no search would bring this variant within TIS_KL, if none would."""
    if variant is baseline or _upper_bound(baseline.full_kl) > TIS_KL / 2:
        return "bf16 alone leaves too much of it"
    if not isinstance(resolve_format(variant.format), str):
        return _FROM_A_PLAN
    if needs_calibration(settings.activations, settings.kv_format):
        return "a search takes neither static activations nor an FP8 KV cache"
    return None


def _smallest(variants: list[VariantResult]) -> VariantResult:
    """Take the first of about the fewest bytes whose KL is not shown to be above another's.

    Formats that cannot be told apart thus keep the user's order, whatever the seed.
    """
    least = min(each.weight_bytes for each in variants)
    alike = [each for each in variants if each.weight_bytes <= _SIMILAR_SIZE * least]
    best = min(alike, key=lambda each: each.full_kl.value)

    def is_worse(variant: VariantResult) -> bool:
        ratio = ratio_of_sums(variant.kl_by_prompt, best.kl_by_prompt)
        return ratio is not None and ratio.excludes(1)

    return next(each for each in alike if each is best or not is_worse(each))


def _reason(chosen: VariantResult, handling: str, obstacle: str | None, prompts: int) -> str:
    """Word the grounds for a handling."""
    kl = chosen.full_kl
    if kl.high is None:
        return f"With too few prompts to bound the KL, this is only the safe choice. {_EXACT}"
    text = f"Its KL is {kl.value:.2g} a token, and at most {kl.high:.2g}"
    if handling == "tis":
        return f"{text}. That is within {TIS_KL:g}, as in published runs that use TIS."
    limit = TIS_KL if handling_for(kl.high) == "plan" else SEARCH_KL
    text += f". That {'is' if kl.excludes(limit) else 'may be'} above {limit:g}, "
    if handling == "plan":
        text += (
            "too much to leave to TIS. The search raises the precision of the layers that cause "
            "most of it, to bring it down to about that."
        )
    elif limit == TIS_KL:
        text += f"too much to leave to TIS, and {obstacle}. {_EXACT}"
    else:
        text += f"so a plan within {TIS_KL:g} would give up much of the saving. "
        text += f"{_EXACT} {_WITHOUT_EXACT}"
    if kl.prompts_needed(prompts, limit):
        text += " With too few prompts to be sure, this errs on the safe side."
    return text
