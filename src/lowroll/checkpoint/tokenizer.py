"""A model's tokenizer, and the tokens that end its turn."""

import os

from torch import nn
from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from lowroll.checkpoint.kimi_tokenizer import load_kimi_tokenizer
from lowroll.errors import LowrollError, short_message
from lowroll.planning import Model, fetch, unwrap_model
from lowroll.planning.hf_models import parse_config
from lowroll.planning.publishers import restate_config


def load_tokenizer(model: Model) -> PreTrainedTokenizerBase | None:
    """Load a model's tokenizer, if it has one. For a model in memory, look where it came from."""
    source = unwrap_model(model).name_or_path if isinstance(model, nn.Module) else model
    assert isinstance(source, str | os.PathLike)
    if isinstance(model, nn.Module) and not _still_exists(source):
        return None
    try:
        if (kimi := load_kimi_tokenizer(source)) is not None:
            return kimi
    except (OSError, UnicodeDecodeError) as error:
        raise LowrollError(f"Cannot read the tokenizer of {source}: {error}") from error
    # Given no vocabulary, transformers would make up an empty tokenizer.
    if not any(fetch(source, name) for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return None
    try:
        name = os.path.expanduser(source)  # noqa: PTH111 (a Hub name is no path)
        return AutoTokenizer.from_pretrained(
            name, config=_config_of(source), trust_remote_code=False
        )
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise LowrollError(
            f"Cannot load the tokenizer of {source}: {short_message(error)}"
        ) from error


def _config_of(source: str | os.PathLike[str]) -> PreTrainedConfig | None:
    """Parse a model's config if transformers alone would misread it, as it does Kimi K2's."""
    if (path := fetch(source, "config.json")) is None:
        return None
    values, _ = PreTrainedConfig.get_config_dict(path.parent)
    return None if restate_config(values) is values else parse_config(path)


def _still_exists(source: str | os.PathLike[str]) -> bool:
    try:
        return bool(source) and fetch(source, "config.json") is not None
    except LowrollError:
        return False


def read_eos_token_ids(
    model: Model, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase | None
) -> frozenset[int]:
    """Collect every EOS token of the model's config, its generation config and its tokenizer."""
    generation_config = None
    if isinstance(model, nn.Module):
        generation_config = getattr(unwrap_model(model), "generation_config", None)
    elif path := fetch(model, "generation_config.json"):
        try:
            generation_config = GenerationConfig.from_pretrained(path.parent)
        except (OSError, ValueError, TypeError) as error:
            raise LowrollError(f"Cannot read {path}: {short_message(error)}") from error
    found = [getattr(owner, "eos_token_id", None) for owner in (config, generation_config)]
    # As in transformers, the text part's is a last resort, since it may be a mere default.
    if found == [None, None]:
        found.append(getattr(config.get_text_config(), "eos_token_id", None))
    found.append(getattr(tokenizer, "eos_token_id", None))
    lists = (ids if isinstance(ids, list) else [ids] for ids in found if ids is not None)
    return frozenset(token for ids in lists for token in ids)
