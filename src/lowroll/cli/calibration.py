"""The prompts that a command calibrates static scales on."""

from pathlib import Path

from lowroll.cli import terminal

MAX_PROMPTS = 512


def calibration_prompts(
    model: str, file: Path | None, column: str | None, activations: str | None, kv_format: str
) -> list[list[int]] | None:
    """Tokenize the prompts to calibrate on, if there are to be any.

    Without a file, they are the built-in ones, where scales are needed and the model is
    unquantized and so stores none.
    """
    from lowroll.engine.loading import is_quantized
    from lowroll.planning import needs_calibration, read_config
    from lowroll.tasks import BUILT_IN_PROMPTS, encode_prompts, read_rows

    if file is not None:
        prompts = read_rows(file, column)
        if len(prompts) > MAX_PROMPTS:
            terminal.echo_err(
                f"Calibrating on the first {MAX_PROMPTS} of {len(prompts):,} prompts."
            )
        return encode_prompts(model, prompts[:MAX_PROMPTS], max_tokens=0, raw=False)
    if not needs_calibration(activations, kv_format) or is_quantized(model, read_config(model)):
        return None
    terminal.echo_err("Calibrating on the built-in prompts; --calibration FILE gives your own.")
    return encode_prompts(model, BUILT_IN_PROMPTS, max_tokens=0, raw=False)
