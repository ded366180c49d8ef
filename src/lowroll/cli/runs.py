"""A run's folder, or a checkpoint that holds only adapters, in the place of a command's model."""

import shlex
from pathlib import Path
from typing import Any

from lowroll.cli import terminal
from lowroll.errors import LowrollError
from lowroll.utils.runs import RUN_JSON, latest_if_run

_PATHS = ("model", "checkpoint", "against", "adapter")


def resolve_runs(context: Any) -> None:
    """Rewrite a command's parameters, so that it sees only models and adapters.

    This happens once, so a checkpoint that a run saves in the meantime changes nothing.
    """
    params = context.params
    typed = params.get("model")
    for name in _PATHS:
        if params.get(name) and (checkpoint := latest_if_run(params[name])):
            terminal.echo_err(f"Using the run's latest checkpoint, {checkpoint}.")
            params[name] = str(checkpoint)
    if "adapter" in params and not params["adapter"] and _holds_only_adapters(params["model"]):
        _use_base_model(context, Path(params["model"]).expanduser())
    if params.get("served_model_name", "") is None:
        params["served_model_name"] = typed


def _holds_only_adapters(model: str) -> bool:
    """Say whether this is such a checkpoint, and still in its run, which has its settings."""
    try:
        folder = Path(model).expanduser().resolve()
        is_in_run = (folder.parent.parent / RUN_JSON).is_file()
        return is_in_run and (folder / "adapter").is_dir() and not (folder / "config.json").exists()
    except (OSError, RuntimeError, ValueError):  # a Hub name or a URL may be no path at all
        return False


def _use_base_model(context: Any, checkpoint: Path) -> None:
    """Take the model from the run, and its precision too unless the command names a format."""
    from lowroll.checkpoint.adapters import adapter_folder, read_base_info
    from lowroll.planning import resolve_format
    from lowroll.planning.plans import HEAD_SUFFIX
    from lowroll.train.run_folder import read_run_info

    params = context.params
    info = read_base_info(adapter_folder(checkpoint))
    config = read_run_info(checkpoint.resolve().parent.parent).config
    params |= {"model": info.model or config.model, "adapter": str(checkpoint)}
    words = [params["model"], "--adapter", params["adapter"]]
    key = "formats" if "formats" in params else "format"
    if not params[key]:  # `convert` always has one, which is its output's.
        settings = config.rollout.engine_keywords
        format = settings.pop("format")
        trained = (info.format or "").removesuffix(HEAD_SUFFIX)
        if isinstance(named := format and resolve_format(format), str) and named != trained:
            raise LowrollError(
                f"{checkpoint} was trained in {trained}, and its run has since gone on in "
                f"{named}. Say which to use with --format."
            )
        settings = {key: format and ([format] if key == "formats" else format), **settings}
        for name, value in settings.items():
            if name in params and context.get_parameter_source(name).name == "DEFAULT":
                if value and value != params[name]:
                    params[name] = value
                    words += _flags("format" if name == key else name, value)
            elif value and name == "quantize_router" and name not in params:
                raise LowrollError("This run quantized its routers, which only `generate` does.")
    terminal.echo_err(f"Loading it as {shlex.join(words)}")


def _flags(name: str, value: object) -> list[str]:
    """Spell a setting as it is typed."""
    flag = f"--{name.replace('_', '-')}"
    if value is True:
        return [flag]
    values = value if isinstance(value, list) else [value]
    return [word for each in values for word in (flag, str(each))]
