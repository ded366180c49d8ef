"""Reading rollouts that any engine produced: token ids and logprobs, in JSON or JSON Lines."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowroll.errors import LowrollError, check_integer, short_list
from lowroll.rollout import Rollout, Sampling, as_iterable, check_token_ids
from lowroll.tasks.readers import jsonfile, textfile
from lowroll.tasks.readers.limits import collect_rows, read_bytes
from lowroll.tasks.readers.traces import flatten_trace

# Each field's key in lowroll comes first, then its keys in vLLM, TRL, verl, SGLang and others.
_ALIASES = {
    "prompt_ids": ("prompt_ids", "prompt_token_ids", "input_ids"),
    "token_ids": ("token_ids", "completion_ids", "response_ids", "output_ids"),
    "logprobs": (
        "logprobs",
        "response_logprobs",
        "rollout_log_probs",
        "output_token_logprobs",
        "completion_logprobs",
    ),
}
# TRL has one mask for padding and another for tools, so a token counts if all that are given agree.
_MASK_KEYS = ("mask", "response_mask", "completion_mask", "tool_mask", "env_mask", "loss_mask")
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
    rollouts = []
    for where, record in records:
        try:
            for each in _traces_in(record):
                rollouts.append(_parse_rollout(each, defaults, overrides, vocab_size))
        except LowrollError as error:
            raise LowrollError(f"{where}: {error}") from None
    if not rollouts:
        raise LowrollError(f"{path} holds no rollouts.")
    if not (sampled := [rollout for rollout in rollouts if rollout]):
        raise LowrollError(f"The masks in {path} hide every token.")
    if hidden := len(rollouts) - len(sampled):
        message = f"The masks hide every token of {hidden:,} of the {len(rollouts):,} rollouts."
        warnings.warn(f"{path}: {message} Those are left out.", stacklevel=1)
    return sampled


def _lacks_tokens(record: Mapping[str, Any]) -> bool:
    return all(record.get(key) is None for key in _ALIASES["token_ids"])


def _traces_in(record: Any) -> list[Any]:
    """List the traces in a line of verifiers' traces.jsonl. Any other record stands for itself."""
    is_episode = isinstance(record, dict) and isinstance(record.get("traces"), list)
    return record["traces"] if is_episode and _lacks_tokens(record) else [record]


def _parse_rollout(
    record: Any, defaults: Any, overrides: Mapping[str, float], vocab_size: int
) -> Rollout | None:
    """Read one record. It gives None if its mask hides every token."""
    if not isinstance(record, dict):
        raise LowrollError("A rollout is an object with prompt_ids, token_ids and logprobs.")
    if _lacks_tokens(record):
        if "nodes" in record:
            record = record | flatten_trace(record)
        elif "response_length" in record:
            record = record | _split_tokens(record)
    prompt, tokens, logprobs = (_get_list(record, name) for name in _ALIASES)
    mask = _get_mask(record, len(prompt), len(tokens))
    positions = [index for index, is_sampled in enumerate(mask) if is_sampled]
    if not positions and any(record.get(key) is not None for key in _MASK_KEYS):
        return None
    check_token_ids([tokens[index] for index in positions], vocab_size, "The sample")
    values = _sampled_logprobs(logprobs, positions, len(tokens))

    # What precedes the first sampled token is prompt, and what follows the last may be padding.
    span = slice(positions[0], positions[-1] + 1)
    prompt = _unpadded(prompt, record.get("prompt_mask")) + tokens[: span.start]
    check_token_ids(prompt, vocab_size, "The prompt")
    check_token_ids(tokens[span], vocab_size, "The sample")
    sampling, suppressed_ids = _get_sampling(record, defaults, overrides, vocab_size)
    return Rollout(
        prompt_ids=prompt,
        token_ids=tokens[span],
        logprobs=values[span],
        mask=torch.tensor(mask[span]),
        sampling=sampling,
        suppressed_ids=suppressed_ids,
    )


def _split_tokens(record: Mapping[str, Any]) -> dict[str, Any]:
    """Split slime's `tokens`, of which the last `response_length` follow the prompt."""
    tokens, length = record.get("tokens"), record["response_length"]
    if not isinstance(tokens, list):
        raise LowrollError("It has a response_length, but no list of tokens.")
    check_integer("response_length", length, least=0, most=len(tokens))
    start = len(tokens) - length
    return {"prompt_ids": tokens[:start], "token_ids": tokens[start:]}


def _get_mask(record: Mapping[str, Any], num_prompt: int, num_tokens: int) -> list[bool]:
    """Mark the tokens that were sampled. A mask may cover the prompt too."""
    mask = [True] * num_tokens
    for key in _MASK_KEYS:
        if (flags := record.get(key)) is None:
            continue
        if not isinstance(flags, list) or not all(flag in (0, 1) for flag in flags):
            raise LowrollError(f"{key} must be a list of ones and zeros.")
        if len(flags) not in (num_tokens, num_prompt + num_tokens):
            raise LowrollError(f"It has {num_tokens:,} tokens and a {key} of {len(flags):,}.")
        own = flags[len(flags) - num_tokens :]
        mask = [so_far and flag == 1 for so_far, flag in zip(mask, own, strict=True)]
    return mask


def _unpadded(prompt: list[Any], prompt_mask: Any) -> list[Any]:
    """Drop the padding that TRL's `prompt_mask` shows. That of verifiers is all zeros."""
    if isinstance(prompt_mask, list) and len(prompt_mask) == len(prompt) and 1 in prompt_mask:
        return prompt[prompt_mask.index(1) :]
    return prompt


def _sampled_logprobs(logprobs: list[Any], positions: list[int], num_tokens: int) -> Tensor:
    """Check the logprobs at the sampled positions, and return them with zeros at the others.

    A file has one for each token, or one for each that was sampled.
    """
    if len(logprobs) not in (num_tokens, len(positions)):
        among = f" among {num_tokens:,}," if len(positions) < num_tokens else ""
        raise LowrollError(
            f"It has {len(positions):,} sampled tokens{among} and {len(logprobs):,} logprobs."
        )
    values = [0.0] * num_tokens
    for count, position in enumerate(positions):
        index = position if len(logprobs) == num_tokens else count
        value = logprobs[index]
        if isinstance(value, list) and value:  # SGLang gives it as the first item of a list.
            value = value[0]
        if type(value) not in (int, float) or not -1e30 < value <= _MAX_LOGPROB:
            raise LowrollError(
                f"Logprob {index} is {value!r:.30}; it must be finite and at most 0."
            )
        values[position] = value
    return torch.tensor(values, dtype=torch.float32)


def _get_sampling(
    record: Mapping[str, Any], defaults: Any, overrides: Mapping[str, float], vocab_size: int
) -> tuple[Sampling, tuple[int, ...]]:
    """Return a record's sampling settings, and the tokens that `min_tokens` suppressed."""
    # `min_tokens` says nothing without those tokens, so it is read only beside them.
    suppressed = record.get("suppressed_ids") or []
    keys = (*_SAMPLING_KEYS, "min_tokens") if suppressed else _SAMPLING_KEYS
    settings: dict[str, Any] = {}
    for source in (defaults, record, record.get("sampling"), overrides):
        if isinstance(source, Mapping):
            settings |= {key: source[key] for key in keys if source.get(key) is not None}
    if settings.get("top_k") == -1:  # This is other engines' way to keep every token.
        settings["top_k"] = 0
    if suppressed:
        check_token_ids(suppressed := list(as_iterable(suppressed)), vocab_size, "suppressed_ids")
        check_integer("min_tokens, beside suppressed_ids,", settings.get("min_tokens"), least=1)
        settings["max_tokens"] = settings["min_tokens"]
    return Sampling(**settings), tuple(suppressed)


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
