"""The arguments and options that mean the same in every command."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from lowroll.chat import ChatOptions
from lowroll.errors import LowrollError

FORMATS = (
    "fp8_block (also fp8), fp8_block_ue8m0, fp8_tensor, fp8_channel, int8, int8_channel, int4, "
    "nvfp4, nvfp4_mse, mxfp4, mxfp4_mse, mxfp8"
)
ACTIVATIONS = (
    "dynamic (the default for 8 bits), static, none (the default for 4 bits), or int8 (for 4 bits, "
    "and fast on a CPU)."
)

ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A Hugging Face Hub name, a folder or a training run.")
]
Format = Annotated[str, Option("--format", help=f"{FORMATS}, bf16 or a plan's .json.")]
Activations = Annotated[str | None, Option(help=ACTIVATIONS)]
KvFormat = Annotated[str, Option(help="The KV cache's format: bf16, fp8 or fp32.")]
Calibration = Annotated[
    Path | None,
    Option(metavar="FILE", help="Prompts to find static activation and FP8 KV scales on."),
]
Keep = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="Keep these tensors too, such as self_attn. Repeatable."),
]
QuantizeRouter = Annotated[
    bool, Option("--quantize-router", help="Quantize the routers too, for comparison.")
]
QuantizeHead = Annotated[
    bool, Option("--quantize-head", help="Hold the LM head in int8, whatever the format.")
]
PromptFile = Annotated[
    Path | None,
    Option("--prompts", metavar="FILE", help="Text, JSON, JSON Lines, CSV, TSV or Parquet."),
]
Column = Annotated[
    str | None, Option(metavar="NAME", help="The file's column of prompts, if it is not found.")
]
Raw = Annotated[bool, Option("--raw", help="Take text as it is, without the chat template.")]
Samples = Annotated[int, Option("--n", "-n", help="Samples for each prompt.")]
MaxTokens = Annotated[int, Option(help="The most tokens in a sample.")]
Temperature = Annotated[float, Option(help="Divides the logits.")]
Seed = Annotated[int, Option(help="The same seed gives the same samples.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
StoredFormat = Annotated[
    str | None,
    Option("--format", help=f"{FORMATS}, bf16 or a plan's .json. By default, as stored."),
]
Adapter = Annotated[
    Path | None,
    Option(metavar="DIR", help="A LoRA adapter in PEFT's layout: a folder, a run or a Hub name."),
]
ChatTemplateKwargs = Annotated[
    str | None,
    Option(metavar="JSON", help="""The template's variables, as '{"enable_thinking": false}'."""),
]
ContinueFinalMessage = Annotated[
    bool,
    Option("--continue-final-message", help="Continue a chat's last assistant message."),
]
KeepSpecialTokens = Annotated[
    bool, Option("--no-skip-special-tokens", help="Keep special tokens in a sample's text.")
]
Stop = Annotated[list[str] | None, Option(help="End a sample here. Repeatable.")]
Backend = Annotated[str, Option(help="auto, or one that `lowroll backends` lists.")]
KvCacheTokens = Annotated[int | None, Option(help="By default, what fits in 1 GiB or the GPU.")]
ApiKey = Annotated[str | None, Option(envvar="LOWROLL_API_KEY", help="The server's key.")]
DEVICES = "cpu, cuda, cuda:N, or auto for a GPU if there is one."
Device = Annotated[str, Option(help=DEVICES)]


def check_json_out(out: Path, overwrite: bool) -> None:
    """Refuse an `--out` that is no .json file, cannot be created, or would replace one unasked."""
    if out.suffix.lower() != ".json" or not out.parent.is_dir():
        raise LowrollError(f"--out must be a .json file in a folder that exists, not {out}.")
    if out.exists() and not overwrite:
        raise LowrollError(f"{out} already exists; --overwrite replaces it.")


def json_object(flag: str, text: str | None) -> dict[str, Any] | None:
    """Read a flag's value, which is a JSON object."""
    if text is None:
        return None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise LowrollError(f"""{flag} takes a JSON object, as '{{"a": 1}}', not {text!r:.60}.""")
    return value


def chat_options(chat_template_kwargs: str | None, continue_final_message: bool) -> ChatOptions:
    """Gather the flags that concern the chat template."""
    return ChatOptions(
        chat_template_kwargs=json_object("--chat-template-kwargs", chat_template_kwargs),
        continue_final_message=continue_final_message,
    )
