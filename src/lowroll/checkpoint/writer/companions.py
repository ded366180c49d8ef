"""The small files that go with a model's weights: tokenizer, processors, licence and the like."""

import os
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import errors as hub
from huggingface_hub import snapshot_download

from lowroll.checkpoint.dialects import modelopt
from lowroll.checkpoint.files import config_path, is_folder
from lowroll.errors import LowrollError, short_message

_TOKENIZER_FILES = ("*.jinja", "*.txt", "*.model", "*.model.v*", "*.tiktoken")
_COMPANIONS = ("*.json", *_TOKENIZER_FILES, "*.py", "*.md", "LICEN[CS]E*", "NOTICE*")
_TEMPLATES = "additional_chat_templates"
# These describe the source's weights. vLLM would take the last two for a quantization config.
_STALE = (
    ".*",
    "config.json",
    "adapter_config.json",
    "*.index.json",
    modelopt.FILE,
    "quantize_config.json",
    "quant_config.json",
)


def download_companions(model: str | os.PathLike[str]) -> Path:
    """Return the folder of a model's config.json, with its companion files downloaded into it."""
    folder = config_path(model).parent
    if not is_folder(model):
        try:
            patterns = [*_COMPANIONS, f"{_TEMPLATES}/*"]
            snapshot_download(os.fspath(model), revision=folder.name, allow_patterns=patterns)
        except (hub.HTTPError, OSError) as error:  # type: ignore[attr-defined]
            raise LowrollError(
                f"Cannot download the files of {model}: {short_message(error)}"
            ) from error
    return folder


def companions_in(folder: Path) -> list[Path]:
    """List the files that are copied from a model's folder as they are."""

    def matches(path: Path, patterns: tuple[str, ...]) -> bool:
        return any(fnmatchcase(path.name, pattern) for pattern in patterns)

    paths = (*folder.iterdir(), *folder.glob(f"{_TEMPLATES}/*"))
    return [p for p in paths if p.is_file() and matches(p, _COMPANIONS) and not matches(p, _STALE)]


def copy_companions(folder: Path, out: Path) -> None:
    """Copy a model's companion files into the folder of a new checkpoint."""
    for path in companions_in(folder):
        destination = out / path.relative_to(folder)
        destination.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, destination)
