"""Reading rollouts that any engine produced: token ids and logprobs, in JSON or JSON Lines."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lowroll.errors import LowrollError, short_list
from lowroll.rollout import Rollout, Sampling, check_token_ids
from lowroll.tasks.readers import jsonfile, textfile
from lowroll.tasks.readers.limits import counted
from lowroll.tasks.readers.prompts import read_bytes

# Ours first; then vLLM's, TRL's, verl's and SGLang's.
_KEYS = {
    "prompt_ids": ("prompt_ids", "prompt_token_ids", "input_ids"),
    "token_ids": ("token_ids", "completion_ids", "response_ids", "output_ids"),
    "logprobs": ("logprobs", "response_logprobs", "rollout_log_probs", "output_token_logprobs"),
}
_SETTINGS = ("temperature", "top_p", "top_k")
_ROUNDING = 1e-3  # a certain token's logprob may come out just above zero


def read_rollouts(path: Path, vocabulary: int, given: Mapping[str, float]) -> list[Rollout]:
    """`given` holds the sampling settings that overrule the file's."""
    values = counted(jsonfile.values(textfile.decode(read_bytes(path), path), path), path)
    shared: Any = {}
    if len(values) == 1:
        document = values[0][1]
        if isinstance(document, dict) and "rollouts" in document:
            shared, document = document.get("sampling") or document, document["rollouts"]
        if isinstance(document, list):
            values = [
                (f"{path}, item {i}", each) for i, each in enumerate(counted(document, path), 1)
            ]
    if not values:
        raise LowrollError(f"{path} holds no rollouts.")
    rollouts = []
    for where, record in values:
        try:
            rollouts.append(_rollout(record, shared, given, vocabulary))
        except LowrollError as error:
            raise LowrollError(f"{where}: {error}") from None
    return rollouts


def _field(record: Mapping[str, Any], name: str) -> list[Any]:
    keys = [key for key in _KEYS[name] if record.get(key) is not None]
    if not keys:
        raise LowrollError(f"It has no {name}, nor {short_list(_KEYS[name][1:])}.")
    value = record[keys[0]]
    if isinstance(value, dict):  # as in OpenAI's completions
        value = value.get("token_logprobs")
    if not isinstance(value, list):
        raise LowrollError(f"{keys[0]} must be a list.")
    return value


def _rollout(record: Any, shared: Any, given: Mapping[str, float], vocabulary: int) -> Rollout:
    if not isinstance(record, dict):
        raise LowrollError("A rollout is an object with prompt_ids, token_ids and logprobs.")
    prompt, tokens, logprobs = (_field(record, name) for name in _KEYS)
    check_token_ids(prompt, vocabulary, "The prompt")
    check_token_ids(tokens, vocabulary, "The sample")
    logprobs = [each[0] if isinstance(each, list) and each else each for each in logprobs]  # SGLang
    if len(logprobs) != len(tokens):
        raise LowrollError(f"It has {len(tokens):,} sampled tokens and {len(logprobs):,} logprobs.")
    for index, value in enumerate(logprobs):
        if type(value) not in (int, float) or not -1e30 < value <= _ROUNDING:
            raise LowrollError(
                f"Logprob {index} is {value!r:.30}; it must be finite and at most 0."
            )
    sources = (
        each
        for each in (shared, record, record.get("sampling"), given)
        if isinstance(each, Mapping)
    )
    settings: dict[str, Any] = {
        key: each[key] for each in sources for key in _SETTINGS if each.get(key) is not None
    }
    if settings.get("top_k") == -1:  # other engines' way to keep every token
        settings["top_k"] = 0
    values = torch.tensor(logprobs, dtype=torch.float32)
    return Rollout(
        prompt_ids=prompt, token_ids=tokens, logprobs=values, sampling=Sampling(**settings)
    )
