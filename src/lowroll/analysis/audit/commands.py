"""The commands that act on an audit, with its own options, as lines for a POSIX shell."""

import os
import re
import shlex

from lowroll.analysis.audit.results import Settings

REWARD = "reward.py:reward"
_DEFAULT_TOKENS = 64  # of an audit, and of a search
# Text that `lowroll train` cannot take for another TOML value, or strip.
_BARE = re.compile(r"(?!(true|false|inf|nan)\Z)[A-Za-z_./~][\w./~:+@-]*")


def train_command(settings: Settings, format: str, handling: str, is_searched: bool = False) -> str:
    """With `is_searched`, `format` is a plan's file, which settles what is kept and rounded."""
    given: dict[str, str | float | tuple[str, ...] | None] = {"model": settings.model}
    if settings.prompt_file:
        given |= {"task.prompts": settings.prompt_file, "task.column": settings.column}
        given["task.reward"] = REWARD
    else:
        given["task.name"] = "gsm8k"
    given |= {"task.raw": settings.raw, "rollout.format": format}
    if format != "bf16" and not is_searched:
        given |= {"rollout.activations": settings.activations, "rollout.keep": settings.keep}
    if format != "bf16" and settings.kv_format != "bf16":
        given["rollout.kv_format"] = settings.kv_format
    if settings.temperature != 1:
        given["rollout.temperature"] = settings.temperature
    if settings.max_tokens > _DEFAULT_TOKENS:  # fewer only make an audit quick
        given["rollout.max_tokens"] = settings.max_tokens
    given["mismatch.handling"] = handling
    return _line("train", *(f"{key}={_setting(value)}" for key, value in given.items() if value))


def search_command(settings: Settings, format: str, max_kl: float, out: str) -> str:
    options = [
        ("--format", format),
        ("--activations", settings.activations),
        *(("--keep", pattern) for pattern in settings.keep),
        ("--prompts", settings.prompt_file),
        ("--column", settings.prompt_file and settings.column),
        ("--max-tokens", settings.max_tokens < _DEFAULT_TOKENS and settings.max_tokens),
        ("--temperature", settings.temperature != 1 and settings.temperature),
        ("--seed", settings.seed),
        ("--max-kl", max_kl),
        ("--out", out),
    ]
    words = [word for flag, value in options if value for word in (flag, str(value))]
    return _line("plan", settings.model, *["--raw"] * settings.raw, *words)


def _setting(value: str | float | tuple[str, ...]) -> str:
    """Write the value of an override: bare where that is safe, and otherwise in TOML."""
    if isinstance(value, tuple):
        return f"[{','.join(map(_toml_string, value))}]"
    if isinstance(value, str):
        return value if _BARE.fullmatch(value) else _toml_string(value)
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
    is_plain = (32 <= byte < 127 and byte not in b"'\\" for byte in os.fsencode(word))
    pairs = zip(os.fsencode(word), is_plain, strict=True)
    return "$'" + "".join(chr(byte) if plain else f"\\{byte:03o}" for byte, plain in pairs) + "'"
