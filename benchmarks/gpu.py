"""The GPU's benchmarks and then its tests, from a clone, with no network and nothing installed.

python benchmarks/gpu.py [--no-tests] [--wheels FOLDER]
python benchmarks/gpu.py --toy   # with no GPU, in Triton's interpreter: only shows that they run

If the machine lacks a package, this says how to fetch its wheel elsewhere. Wheels are unpacked into
a temporary folder. This file imports only the standard library.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TRANSFORMERS = (5, 19)
FOR_FIGURES = (
    *("torch", "triton", "transformers", "numpy", "safetensors", "huggingface-hub", "filelock"),
    *("jinja2", "psutil", "rich", "typer", "xxhash", "zstandard"),
)
FOR_TESTS = ("pytest", "pytest-xdist", "hypothesis", "peft")
FOR_COMMANDS = ("pydantic", "httpx2", "numba", "matplotlib", "charset-normalizer")
TEST_SECONDS = 300


def installed(path: list[str], name: str) -> tuple[int, ...] | None:
    """The major and minor version of the first such package on the path."""
    found = next(iter(distributions(name=name, path=path)), None)
    return found and tuple(map(int, re.findall(r"\d+", found.version)[:2]))


def check_packages(path: list[str], names: tuple[str, ...]) -> None:
    """Exit with the commands that fetch the wheels of any packages that are missing."""
    missing = [name for name in names if name != "transformers" and not installed(path, name)]
    wanted = [" ".join(missing)] if missing else []
    if (installed(path, "transformers") or ()) < TRANSFORMERS:
        missing.append("transformers=={}.{}.0".format(*TRANSFORMERS))
        wanted.append(f"--no-deps {missing[-1]}")  # or it would replace the machine's NumPy too
    if missing:
        systems = (f"{tag}_{platform.machine()}" for tag in ("manylinux2014", "manylinux_2_28"))
        download = (
            f"  pip download --dest wheels --only-binary :all: --python-version "
            f"{platform.python_version()} --platform {' --platform '.join(systems)}"
        )
        commands = "\n".join(f"{download} {packages}" for packages in wanted)
        sys.exit(
            f"This machine lacks {', '.join(missing)}. Where there is a network, run\n\n"
            f"{commands}\n\nThen bring that folder here, and add --wheels wheels."
        )


def unpack(folder: Path, target: str) -> None:
    if not (wheels := sorted(folder.glob("*.whl"))):
        sys.exit(f"There is no wheel in {folder}.")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
    if subprocess.call([*pip, "--no-compile", "--target", target, *wheels]):
        sys.exit(f"The wheels in {folder} cannot be installed, for the reason above.")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--no-tests", action="store_true", help="run only the benchmarks")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels that the machine lacks")
    parser.add_argument("--toy", action="store_true", help="tiny sizes; tests are only collected")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as unpacked:
        if options.wheels:
            unpack(options.wheels, unpacked)
        path = [unpacked, *sys.path]
        for_tests = FOR_TESTS if options.toy else FOR_TESTS + FOR_COMMANDS
        check_packages(path, FOR_FIGURES if options.no_tests else FOR_FIGURES + for_tests)
        folders = filter(None, [str(ROOT / "src"), unpacked, os.environ.get("PYTHONPATH")])
        os.environ.update(PYTHONPATH=os.pathsep.join(folders), PYTHONUNBUFFERED="1")
        if options.toy:
            os.environ.update(TRITON_INTERPRET="1")

        # The figures come first, so that a run that is cut short still has them.
        figures = [sys.executable, ROOT / "benchmarks/gpu_figures.py", *["--toy"] * options.toy]
        status = subprocess.call(figures)
        if options.no_tests:
            return status
        tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/gpu"]
        workers = ["-n", "logical", "--maxprocesses", "12", "--dist", "worksteal"]
        tests += ["--collect-only", "-q"] if options.toy else workers
        os.environ["OMP_NUM_THREADS"] = "1"  # as the tests' processes fill the cores
        tests += [f"--timeout={TEST_SECONDS}"] if installed(path, "pytest-timeout") else []
        return subprocess.call(tests) or status


if __name__ == "__main__":
    sys.exit(main())
