"""The code that the benchmarks share: peers, measuring in separate processes, and tables.

Every benchmark takes `--toy`, which only shows that it runs: on a tiny model, with few repeats, in
one process and with no peer to install.
"""

import io
import json
import os
import resource
import runpy
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

import toy

# The tests' support code pins the peers, and holds the sizes of large models.
sys.path.append(str(toy.TINY.parent))
peers = import_module("peers")

if TOY := "--toy" in sys.argv:
    sys.argv.remove("--toy")  # before the script reads its arguments
THREADS = 2
RELEASE = "0399256"
_MARK = "Measured: "  # marks the result, since peers print too
# glibc otherwise returns each large temporary to the kernel, which slows the peers up to 4×.
FAIR_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}


def toy_folder() -> Path:
    """Return the folder with the toy's model and data, writing it at its first use."""
    folder = peers.peer_folder(Path(toy.__file__).read_text(), toy.TINY.read_text())
    if not folder.exists():
        toy.write(folder)
    return folder


GRANITE = str(toy_folder()) if TOY else "ibm-granite/granite-3.1-1b-a400m-instruct"


def release_source() -> Path:
    """Return the first release's `src`, taking it from this repository's history at first use."""
    folder = peers.peer_folder("lowroll", RELEASE)
    if not folder.exists():
        command = "git", "archive", RELEASE, "src"
        archive = subprocess.check_output(command, cwd=Path(__file__).parents[1])
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
                tar.extractall(draft := Path(scratch, "release"), filter="data")
            draft.rename(folder)
    return folder / "src"


def measure_apart(
    *arguments: object,
    script: Path | None = None,
    label: str = "",
    python: str | Path = sys.executable,
    **environment: str,
) -> Any:
    """Run a script, by default this one again, and return what it passes to `report`."""
    print("measuring", *([label] if label else arguments), file=sys.stderr)
    command = [str(script or sys.argv[0]), *map(str, arguments)]
    if TOY:  # a new process would spend nearly all of its time on imports
        with mock.patch.object(sys, "argv", command), redirect_stdout(io.StringIO()) as text:
            runpy.run_path(command[0], run_name="__main__")
        output = text.getvalue()
    else:
        variables = os.environ | {"OMP_NUM_THREADS": str(THREADS)} | environment
        output = subprocess.check_output([python, *command], env=variables, errors="replace")
    return json.loads(output.rpartition(_MARK)[2].splitlines()[0])


@contextmanager
def server(*options: str, **variables: str) -> Iterator[tuple[str, psutil.Process]]:
    """Serve Granite in block FP8 on a free loopback port, and yield the URL and the process."""
    command = [sys.executable, "-m", "lowroll", "serve", GRANITE, "--format", "fp8", "--port", "0"]
    environment = os.environ | {"OMP_NUM_THREADS": str(THREADS)} | variables
    with subprocess.Popen(
        [*command, *options], env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            yield url, psutil.Process(process.pid)
        finally:
            process.terminate()


def peak_gib() -> float:
    """Read this process's peak resident memory so far, in GiB."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "linux":  # where that figure is inherited from the parent
        peak = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return peak / 2**30


def report(**figures: object) -> None:
    """End a measurement, adding the `peak` unless it is given."""
    print(_MARK + json.dumps({"peak": peak_gib(), **figures}), flush=True)


def show(*rows: list[str]) -> None:
    """Print a table whose first row is the header, and whose first column holds the labels."""
    from lowroll.cli.terminal import echo_table  # which the first release lacks

    echo_table(rows, numeric=range(1, len(rows[0])))


class SilentLogger:
    """A `RunLogger` for training runs that shows nothing."""

    def begin(self, stage: str, total: int | None = None) -> None:
        pass

    def advance(self, amount: int = 1) -> None:
        pass

    def log_metrics(self, metrics: dict[str, float]) -> None:
        pass

    def log_message(self, text: str) -> None:
        pass
