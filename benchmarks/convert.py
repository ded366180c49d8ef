"""Converting Granite, with lowroll and with llm-compressor, on 2 threads.

Each run is a new process. Its time runs from opening the model until the files are written, without
imports. lowroll's includes waiting for the disk; llm-compressor does not wait. `--large` adds a
checkpoint of Granite's layers 11 times over, which needs 40 GB of disk.

python benchmarks/convert.py [--large]
"""

import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from harness import FAIR_MALLOC, GRANITE, TOY, measure_apart, peers, report, show

PRESETS = {"fp8_block": "FP8_BLOCK", "nvfp4": "NVFP4A16"}
TIMES = 2 if TOY else 11


def time_lowroll(source: str, out: str, format: str) -> float:
    from lowroll import convert

    start = time.perf_counter()
    convert(source, out, format, dialect="compressed-tensors")
    return time.perf_counter() - start


def time_llm_compressor(source: str, out: str, format: str) -> float:
    """Time llm-compressor's `oneshot`. Its streaming `model_free_ptq` refuses stacked experts."""
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoModelForCausalLM

    start = time.perf_counter()
    recipe = QuantizationModifier(scheme=PRESETS[format], ignore=["lm_head"])
    oneshot(model=AutoModelForCausalLM.from_pretrained(source), recipe=recipe, output_dir=out)
    return time.perf_counter() - start


def repeat_layers(source: Path, out: Path) -> None:
    from safetensors.torch import load_file, save_file

    out.mkdir()
    config = json.loads((source / "config.json").read_text())
    files = {}
    layers = config["num_hidden_layers"]
    tensors = load_file(source / "model.safetensors")
    for repeat in range(TIMES):
        shard = {} if repeat else {k: v for k, v in tensors.items() if ".layers." not in k}
        for name, tensor in tensors.items():
            if ".layers." in name:
                _, _, layer, rest = name.split(".", 3)
                shard[f"model.layers.{repeat * layers + int(layer)}.{rest}"] = tensor
        save_file(shard, out / f"{repeat}.safetensors")
        files |= dict.fromkeys(shard, f"{repeat}.safetensors")
    config["num_hidden_layers"] *= TIMES
    (out / "config.json").write_text(json.dumps(config))
    (out / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def gib(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 2**30


def main() -> None:
    if len(sys.argv) == 5:
        timer = time_lowroll if sys.argv[1] == "lowroll" else time_llm_compressor
        report(seconds=timer(*sys.argv[2:]))
        return
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.safetensors"]
    granite = Path(GRANITE if TOY else snapshot_download(GRANITE, allow_patterns=patterns))
    environment = FAIR_MALLOC | (
        {} if TOY else {"PYTHONPATH": str(peers.install_peers(*peers.LLM_COMPRESSOR))}
    )
    rows = [["converter", "GiB in", "GiB out", "seconds", "speed to the peer", "peak GiB"]]
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        large = Path(scratch, "large")

        def run(who: str, source: Path, format: str, peer: float | None = None) -> float:
            if not TOY:
                os.sync()
            result = measure_apart(
                who, source, out, format, **({} if who == "lowroll" else environment)
            )
            seconds = result["seconds"]
            sizes = (f"{gib(each):.2f}" for each in (source, out))
            ratio = f"{peer / seconds:.1f}×" if peer else ""
            rows.append(
                [f"{who} {format}", *sizes, f"{seconds:.1f}", ratio, f"{result['peak']:.2f}"]
            )
            shutil.rmtree(out)
            return seconds

        for format in PRESETS:
            measure_apart("lowroll", granite, out, format)  # compiles, and fills the page cache
            shutil.rmtree(out)
            run(
                "lowroll",
                granite,
                format,
                peer=None if TOY else run("llm-compressor", granite, format),
            )
        if "--large" in sys.argv:
            repeat_layers(granite, large)
            run("lowroll", large, "nvfp4")
    show(*rows)


if __name__ == "__main__":
    main()
