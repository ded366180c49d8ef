"""Run lowroll or its tests from a clone, installing whatever is needed into .venv first.

python3 run.py audit    # or any other lowroll command
python3 run.py test     # further arguments go to pytest
"""

import os
import re
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TORCH = "torch==2.13.0"
TORCH_INDEX = "https://download.pytorch.org/whl"
FIRST_CUDA_13_DRIVER = 580


def python_of(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def torch_build() -> str:
    """Name the build of torch that suits this machine: cpu, cu126 or cu130."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if sys.platform != "linux" or is_hidden:  # Triton has wheels only for Linux.
        return "cpu"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        drivers = subprocess.check_output(query, stderr=subprocess.DEVNULL, timeout=30)
        driver = int(drivers.partition(b".")[0])
    except (OSError, ValueError, subprocess.SubprocessError):
        return "cpu"
    return "cu130" if driver >= FIRST_CUDA_13_DRIVER else "cu126"


def make_environment(folder: Path, build: str = "cpu") -> Path:
    """Make a virtual environment with this build of torch, and return its Python."""
    python = python_of(folder)
    venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    if sys.platform != "linux":
        install(python, TORCH)
    elif build == "cu130":
        # This is PyPI's own build. With ==, an installed CPU build would pass for it.
        install(python, TORCH.replace("==", "==="))
    else:
        try:  # pip's own sources get the first try.
            install(python, f"{TORCH}+{build}", stderr=subprocess.DEVNULL)
        except subprocess.CalledProcessError:
            install(python, f"{TORCH}+{build}", "--index-url", f"{TORCH_INDEX}/{build}")
    return python


def install(python: Path, *arguments: str, stderr: int | None = None) -> None:
    command = [python, "-m", "pip", "install", "--quiet", *arguments]
    subprocess.run(command, stdout=sys.stderr, stderr=stderr, check=True)


def prepared_python() -> Path:
    """Return the Python of .venv, which is set up again whenever the requirements have changed.

    A CUDA build stays once it is there, as a cluster's nodes with and without GPUs share a clone.
    """
    folder = ROOT / ".venv"
    stamp = folder / "installed"
    installed = stamp.read_text() if stamp.exists() else ""
    cuda = re.search(r"^torch==\S+\+(cu\d+)$", installed, re.MULTILINE)
    build = cuda[1] if cuda else torch_build()
    torch = TORCH if build == "cpu" else f"{TORCH}+{build}"
    wanted = f"{ROOT}\n{torch}\n{(ROOT / 'pyproject.toml').read_text()}"
    if installed != wanted:
        what = "lowroll" if build == "cpu" else "lowroll and torch's CUDA build, of several GB,"
        print(f"Installing {what} into {folder}. This takes a few minutes.", file=sys.stderr)
        install(make_environment(folder, build), "--editable", f"{ROOT}[test]")
        stamp.write_text(wanted)
    return python_of(folder)


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 (this file meets whatever Python the user has)
        sys.exit("lowroll needs Python 3.11 or later.")
    try:
        python = prepared_python()
    except subprocess.CalledProcessError:
        sys.exit("The installation failed, for the reason above. Run this again to resume it.")
    command = [str(python), "-m", "lowroll", *arguments]
    if arguments[:1] == ["test"]:
        os.chdir(ROOT)
        command = [str(python), "-m", "pytest", "-n", "2", *arguments[1:]]
    if os.name != "nt":
        os.execv(python, command)
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
