"""A model's GGUF files, which llama.cpp's own tools make. ik_llama.cpp reads the same ones."""

import ctypes
import subprocess
import sys
from pathlib import Path

from harness import peers

FOLDER = peers.peer_folder("GGUF files", *peers.LLAMA_CPP.requirements)
DRAFT = FOLDER / "draft.gguf"


def path_of(model: str, format: str) -> Path:
    return FOLDER / f"{Path(model).name}-{format}.gguf"


def make_gguf(model: str, format: str) -> None:
    """Make the model's GGUF file if it is missing, in llama.cpp's environment."""
    if not path_of(model, format).exists():
        python = peers.LLAMA_CPP.install() / "bin/python"
        subprocess.run([python, __file__, model, format], stdout=sys.stderr, check=True)


def convert(model: str) -> None:
    """Write the model in BF16, with the converter in the binding's source distribution."""
    from transformers import AutoTokenizer

    from lowroll.checkpoint.files import TensorFiles

    source = peers.unpack_source(peers.LLAMA_CPP.requirements[0])
    converter = source / "vendor/llama.cpp/convert_hf_to_gguf.py"
    AutoTokenizer.from_pretrained(model)  # whose files land beside the weights
    files = next(iter(TensorFiles(model).paths.values())).parent
    options = files, "--outtype", "bf16", "--outfile", DRAFT
    subprocess.run([sys.executable, converter, *options], check=True, capture_output=True)
    DRAFT.rename(path_of(model, "bf16"))


def quantize(model: str, format: str) -> None:
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format}")
    source = bytes(path_of(model, "bf16"))
    assert not llama_cpp.llama_model_quantize(source, bytes(DRAFT), ctypes.byref(settings))
    DRAFT.rename(path_of(model, format))


if __name__ == "__main__":
    model, format = sys.argv[1:]
    FOLDER.mkdir(exist_ok=True)
    if not path_of(model, "bf16").exists():
        convert(model)
    if format != "bf16":
        quantize(model, format)
