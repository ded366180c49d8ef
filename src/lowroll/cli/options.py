"""Arguments that mean the same in every command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ModelName = Annotated[str, Argument(metavar="MODEL", help="A Hugging Face Hub name or a folder.")]
Format = Annotated[str, Option("--format", help="fp8_block (also fp8) or bf16.")]
Activations = Annotated[
    str | None, Option(help="dynamic (the default for FP8) or none, which quantizes only weights.")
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
