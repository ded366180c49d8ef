"""Run lowroll or its tests from a clone, installing whatever is needed into .venv first.

python3 run.py audit    # or any other lowroll command
python3 run.py test     # further arguments go to pytest
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TORCH = "torch==2.13.0"
TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def python_of(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def make_environment(folder: Path) -> Path:
    """A virtual environment with torch's CPU build. Returns its Python."""
    python = python_of(folder)
    venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    if sys.platform != "linux":
        install(python, TORCH)
        return python
    # On Linux, PyPI's torch brings several GB of CUDA. pip's own sources get the first try.
    try:
        install(python, f"{TORCH}+cpu", stderr=subprocess.DEVNULL)
    except subprocess.CalledProcessError:
        install(python, f"{TORCH}+cpu", "--index-url", TORCH_CPU_INDEX)
    return python


def install(python: Path, *arguments: str, stderr: int | None = None) -> None:
    command = [python, "-m", "pip", "install", "--quiet", *arguments]
    subprocess.run(command, stdout=sys.stderr, stderr=stderr, check=True)


def prepared_python() -> Path:
    """The Python of .venv, which is set up again whenever the requirements have changed."""
    folder = ROOT / ".venv"
    wanted, stamp = (
        f"{ROOT}\n{TORCH}\n{(ROOT / 'pyproject.toml').read_text()}",
        folder / "installed",
    )
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing lowroll into {folder}. This takes a few minutes.", file=sys.stderr)
        install(make_environment(folder), "--editable", f"{ROOT}[test]")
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
