"""Arguments that mean the same in every command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lowroll.errors import LowrollError

FORMATS = (
    "fp8_block (also fp8), fp8_block_ue8m0, fp8_tensor, fp8_channel, nvfp4, nvfp4_mse, mxfp4, "
    "mxfp4_mse, mxfp8"
)

ModelName = Annotated[str, Argument(metavar="MODEL", help="A Hugging Face Hub name or a folder.")]
Format = Annotated[str, Option("--format", help=f"{FORMATS}, bf16 or a plan's .json.")]
Activations = Annotated[
    str | None,
    Option(help="dynamic (the default for FP8), static, or none (the default for 4 bits)."),
]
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
Backend = Annotated[str, Option(help="auto, or one that `lowroll backends` lists.")]
KvCacheTokens = Annotated[int | None, Option(help="By default, what fits in 1 GiB.")]
ApiKey = Annotated[str | None, Option(envvar="LOWROLL_API_KEY", help="The server's key.")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]


def check_json_out(out: Path, overwrite: bool) -> None:
    if out.suffix.lower() != ".json" or not out.parent.is_dir():
        raise LowrollError(f"--out must be a .json file in a folder that exists, not {out}.")
    if out.exists() and not overwrite:
        raise LowrollError(f"{out} already exists; --overwrite replaces it.")
