"""The prompts that a command calibrates static scales on."""

from pathlib import Path

from lowroll.cli import terminal

MOST_PROMPTS = 512


def calibration_prompts(
    model: str, file: Path | None, column: str | None, activations: str | None, kv_format: str
) -> list[list[int]] | None:
    """The file's prompts; else the built-in ones, if scales are needed and none can be stored."""
    from lowroll.engine.loading import is_quantized
    from lowroll.planning import read_config
    from lowroll.tasks import BUILT_IN_PROMPTS, encode_prompts, read_rows

    if file is not None:
        prompts = read_rows(file, column)
        if len(prompts) > MOST_PROMPTS:
            terminal.tell(f"Calibrating on the first {MOST_PROMPTS} of {len(prompts):,} prompts.")
        return encode_prompts(model, prompts[:MOST_PROMPTS], max_tokens=0, raw=False)
    if (activations != "static" and kv_format != "fp8") or is_quantized(model, read_config(model)):
        return None
    terminal.tell("Calibrating on the built-in prompts; --calibration FILE gives your own.")
    return encode_prompts(model, BUILT_IN_PROMPTS, max_tokens=0, raw=False)
