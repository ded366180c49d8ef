"""Reading rollouts that any engine produced: token ids and logprobs, in JSON or JSON Lines."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lowroll.errors import LowrollError, short_list
from lowroll.rollout import Rollout, Sampling, check_token_ids
from lowroll.tasks.readers import jsonfile, textfile
from lowroll.tasks.readers.limits import collect_rows, read_bytes

# Each field's key in lowroll comes first, then its keys in vLLM, TRL, verl and SGLang.
_ALIASES = {
    "prompt_ids": ("prompt_ids", "prompt_token_ids", "input_ids"),
    "token_ids": ("token_ids", "completion_ids", "response_ids", "output_ids"),
    "logprobs": ("logprobs", "response_logprobs", "rollout_log_probs", "output_token_logprobs"),
}
_SAMPLING_KEYS = ("temperature", "top_p", "top_k")
_MAX_LOGPROB = 1e-3  # Rounding may put a certain token's logprob just above zero.


def read_rollouts(path: Path, vocab_size: int, overrides: Mapping[str, float]) -> list[Rollout]:
    """Read a file of rollouts. `overrides` holds sampling settings that replace the file's."""
    text = textfile.decode(read_bytes(path), path)
    records = collect_rows(jsonfile.iter_values(text, path), path)
    defaults: Any = {}
    if len(records) == 1:
        _, document = records[0]
        if isinstance(document, dict) and "rollouts" in document:
            defaults = document.get("sampling") or document
            document = document["rollouts"]
        if isinstance(document, list):
            records = jsonfile.locate_items(collect_rows(document, path), path)
    if not records:
        raise LowrollError(f"{path} holds no rollouts.")
    rollouts = []
    for where, record in records:
        try:
            rollouts.append(_parse_rollout(record, defaults, overrides, vocab_size))
        except LowrollError as error:
            raise LowrollError(f"{where}: {error}") from None
    return rollouts


def _parse_rollout(
    record: Any, defaults: Any, overrides: Mapping[str, float], vocab_size: int
) -> Rollout:
    if not isinstance(record, dict):
        raise LowrollError("A rollout is an object with prompt_ids, token_ids and logprobs.")
    prompt, tokens, logprobs = (_get_list(record, name) for name in _ALIASES)
    check_token_ids(prompt, vocab_size, "The prompt")
    check_token_ids(tokens, vocab_size, "The sample")
    # SGLang gives a token's logprob as the first item of a list.
    logprobs = [each[0] if isinstance(each, list) and each else each for each in logprobs]
    if len(logprobs) != len(tokens):
        raise LowrollError(f"It has {len(tokens):,} sampled tokens and {len(logprobs):,} logprobs.")
    for index, value in enumerate(logprobs):
        if type(value) not in (int, float) or not -1e30 < value <= _MAX_LOGPROB:
            raise LowrollError(
                f"Logprob {index} is {value!r:.30}; it must be finite and at most 0."
            )
    settings: dict[str, Any] = {}
    for source in (defaults, record, record.get("sampling"), overrides):
        if isinstance(source, Mapping):
            settings |= {key: source[key] for key in _SAMPLING_KEYS if source.get(key) is not None}
    if settings.get("top_k") == -1:  # This is other engines' way to keep every token.
        settings["top_k"] = 0
    values = torch.tensor(logprobs, dtype=torch.float32)
    sampling = Sampling(**settings)
    return Rollout(prompt_ids=prompt, token_ids=tokens, logprobs=values, sampling=sampling)


def _get_list(record: Mapping[str, Any], name: str) -> list[Any]:
    """Return a record's list `name`, under whichever of its aliases the record has."""
    key = next((key for key in _ALIASES[name] if record.get(key) is not None), None)
    if key is None:
        raise LowrollError(f"It has no {name}, nor {short_list(_ALIASES[name][1:])}.")
    value = record[key]
    if isinstance(value, dict):  # OpenAI's completions nest the logprobs.
        value = value.get("token_logprobs")
    if not isinstance(value, list):
        raise LowrollError(f"{key} must be a list.")
    return value
