"""The commands that act on an audit, with its own options, as lines for a POSIX shell."""

import os
import re
import shlex

from lowroll.analysis.audit.results import AuditSettings

_DEFAULT_TOKENS = 64  # of an audit, and of a search
# Text that `lowroll train` cannot take for another TOML value, or strip.
_BARE_VALUE = re.compile(r"(?!(true|false|inf|nan)\Z)[A-Za-z_./~][\w./~:+@-]*")
# Bytes that cannot stand as they are inside a shell's $'...'.
_NEEDS_ESCAPE = re.compile(rb"[^ -~]|['\\]")


def train_command(
    settings: AuditSettings, format: str, handling: str, is_searched: bool = False
) -> str:
    """Write the command that trains with the audit's settings.

    With `is_searched`, `format` is a plan's file, which settles all that is quantized.
    """
    overrides: dict[str, str | float | tuple[str, ...] | None] = {"model": settings.model}
    if settings.prompt_file:
        overrides |= {"task.prompts": settings.prompt_file, "task.column": settings.column}
        overrides["task.reward"] = "reward.py:reward"
    else:
        overrides["task.name"] = "gsm8k"
    overrides |= {"task.raw": settings.raw, "rollout.format": format}
    if format != "bf16" and not is_searched:
        overrides |= {"rollout.activations": settings.activations, "rollout.keep": settings.keep}
        overrides["rollout.quantize_head"] = settings.quantize_head
    if format != "bf16" and settings.kv_format != "bf16":
        overrides["rollout.kv_format"] = settings.kv_format
    if settings.temperature != 1:
        overrides["rollout.temperature"] = settings.temperature
    if settings.max_tokens > _DEFAULT_TOKENS:  # fewer only make an audit quick
        overrides["rollout.max_tokens"] = settings.max_tokens
    overrides["mismatch.handling"] = handling
    if settings.device != "cpu":
        overrides["device"] = settings.device
    return _line(
        "train", *(f"{key}={_override_value(value)}" for key, value in overrides.items() if value)
    )


def search_command(settings: AuditSettings, format: str, max_kl: float, out: str) -> str:
    """Write the command that searches for a plan, leaving out the options at their defaults."""
    options = [
        ("--format", format),
        ("--activations", settings.activations),
        *(("--keep", pattern) for pattern in settings.keep),
        ("--prompts", settings.prompt_file),
        ("--column", settings.prompt_file and settings.column),
        ("--max-tokens", settings.max_tokens < _DEFAULT_TOKENS and settings.max_tokens),
        ("--temperature", settings.temperature != 1 and settings.temperature),
        ("--seed", settings.seed),
        ("--device", settings.device != "cpu" and settings.device),
        ("--max-kl", max_kl),
        ("--out", out),
    ]
    words = ["--raw"] if settings.raw else []
    words += ["--quantize-head"] if settings.quantize_head else []
    words += [word for flag, value in options if value for word in (flag, str(value))]
    return _line("plan", settings.model, *words)


def check_command(settings: AuditSettings) -> str:
    """Write the command that compares a checkpoint with its source, tensor by tensor."""
    return _line("check", settings.model, "--against", settings.source)


def decode_command(model: str, out: str) -> str:
    """Write the command that makes a model to train from one that is quantized."""
    return _line("convert", model, out, "--format", "bf16")


def _override_value(value: str | float | tuple[str, ...]) -> str:
    """Write the value of an override: bare where that is safe, and otherwise in TOML."""
    if isinstance(value, tuple):
        return f"[{','.join(map(_toml_string, value))}]"
    if isinstance(value, str):
        return value if _BARE_VALUE.fullmatch(value) else _toml_string(value)
    return str(value).lower()


def _toml_string(text: str) -> str:
    # A surrogate stands for a byte of a file's name that is not UTF-8. TOML has no escape for it.
    escaped = re.sub(r'["\\\x00-\x1f\x7f]', lambda match: f"\\u{ord(match[0]):04x}", text)
    return f'"{escaped}"'


def _line(*words: str) -> str:
    return " ".join(["lowroll", *map(_quoted, words)])


def _quoted(word: str) -> str:
    """Quote a word. What a terminal cannot show is spelled in bytes, inside `$'...'`."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = _NEEDS_ESCAPE.sub(lambda match: b"\\%03o" % ord(match[0]), os.fsencode(word))
    return f"$'{escaped.decode()}'"
