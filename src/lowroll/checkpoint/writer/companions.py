"""The small files that go with a model's weights: tokenizer, processors, licence and the like."""

import os
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import errors as hub
from huggingface_hub import snapshot_download

from lowroll.checkpoint.dialects import modelopt
from lowroll.errors import LowrollError, short_message
from lowroll.planning import fetch

_COMPANIONS = (
    *("*.json", "*.jinja", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.py", "*.md"),
    *("LICEN[CS]E*", "NOTICE*"),
)
_TEMPLATES = "additional_chat_templates"
# These describe the source's weights. vLLM would take the last two for a declaration.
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
    """Give the folder that holds a model's configuration, with its companions in it."""
    config = fetch(model, "config.json")
    assert config
    if (folder := config.parent) != Path(model).expanduser():
        try:
            wanted = [*_COMPANIONS, f"{_TEMPLATES}/*"]
            snapshot_download(os.fspath(model), revision=folder.name, allow_patterns=wanted)
        except (hub.HTTPError, OSError) as error:  # type: ignore[attr-defined]
            raise LowrollError(
                f"Cannot download the files of {model}: {short_message(error)}"
            ) from error
    return folder


def companions_in(folder: Path) -> list[Path]:
    def matches(path: Path, patterns: tuple[str, ...]) -> bool:
        return any(fnmatchcase(path.name, pattern) for pattern in patterns)

    paths = (*folder.iterdir(), *folder.glob(f"{_TEMPLATES}/*"))
    return [p for p in paths if p.is_file() and matches(p, _COMPANIONS) and not matches(p, _STALE)]


def copy_companions(folder: Path, out: Path) -> None:
    for path in companions_in(folder):
        (out / path.relative_to(folder)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, out / path.relative_to(folder))
