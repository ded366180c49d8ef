"""What the benchmarks share: peers, separate processes and the table.

Every benchmark takes `--toy`, which only shows that it runs: on a tiny model, with few repeats, in
one process and with no peer to install.
"""

import hashlib
import io
import json
import os
import resource
import runpy
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from lowroll.cli.terminal import say_table

import toy

if TOY := "--toy" in sys.argv:
    sys.argv.remove("--toy")  # before the script reads its arguments
THREADS = 2
_MARK = "Measured: "  # peers print too
# glibc otherwise returns each large temporary to the kernel, which slows the peers up to 4×.
FAIR_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}


def peer_folder(*requirements: str) -> Path:
    """Where exactly these packages are, once they have been installed."""
    name = hashlib.sha256(" ".join([sys.implementation.cache_tag, *requirements]).encode())
    return Path(__file__).parent / ".peers" / name.hexdigest()[:12]


def toy_folder() -> Path:
    """The folder with the toy's model and data, which is written at its first use."""
    folder = peer_folder(Path(toy.__file__).read_text(), toy.TINY.read_text())
    if not folder.exists():
        toy.write(folder)
    return folder


GRANITE = str(toy_folder()) if TOY else "ibm-granite/granite-3.1-1b-a400m-instruct"


def install_peers(*requirements: str, whole: bool = False) -> Path:
    """A folder with these packages, and only if `whole` with those that they require."""
    folder = peer_folder(*requirements)
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            target = Path(scratch) / "packages"
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
            pip += [] if whole else ["--no-deps"]
            subprocess.run([*pip, "--target", target, *requirements], stdout=sys.stderr, check=True)
            target.rename(folder)
    return folder


@dataclass(frozen=True)
class Environment:
    """A virtual environment on top of this one, for a peer whose pins conflict with another's.

    `bare` packages come without what they require. Entry points of both environments are found.
    """

    requirements: tuple[str, ...]
    bare: tuple[str, ...] = ()

    @property
    def folder(self) -> Path:
        return peer_folder(sys.prefix, *self.requirements, *self.bare)

    @property
    def python(self) -> Path | None:
        """None until it is installed."""
        return self.folder / "bin/python" if (self.folder / "installed").exists() else None

    def install(self) -> Path:
        if not self.python:
            venv.create(self.folder, clear=True, symlinks=True)
            (packages,) = self.folder.glob("lib/*/site-packages")
            below = sysconfig.get_path("purelib")
            (packages / "below.pth").write_text(f"import site; site.addsitedir({below!r})")
            pip = [self.folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
            for options in (self.requirements, self.bare and ("--no-deps", *self.bare)):
                if options:
                    subprocess.run([*pip, "--no-warn-conflicts", *options], check=True)
            (self.folder / "installed").touch()
        return self.folder


def measure_apart(
    *arguments: object, python: str | Path = sys.executable, **environment: str
) -> Any:
    """Run this script again with these arguments, and return what it passes to `report`."""
    print("measuring", *arguments, file=sys.stderr)
    command = [sys.argv[0], *map(str, arguments)]
    if TOY:  # a new process would spend nearly all of its time on imports
        with mock.patch.object(sys, "argv", command), redirect_stdout(io.StringIO()) as text:
            runpy.run_path(command[0], run_name="__main__")
        output = text.getvalue()
    else:
        variables = os.environ | {"OMP_NUM_THREADS": str(THREADS)} | environment
        output = subprocess.check_output([python, *command], env=variables, errors="replace")
    return json.loads(output.rpartition(_MARK)[2].splitlines()[0])


@contextmanager
def server(*options: str) -> Iterator[tuple[str, psutil.Process]]:
    """`lowroll serve` with Granite in block FP8, on a free loopback port: its URL and process."""
    command = [sys.executable, "-m", "lowroll", "serve", GRANITE, "--format", "fp8", "--port", "0"]
    environment = os.environ | {"OMP_NUM_THREADS": str(THREADS)}
    with subprocess.Popen(
        [*command, *options], env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            yield url, psutil.Process(process.pid)
        finally:
            process.terminate()


def peak_gib() -> float:
    """This process's peak resident memory so far."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "linux":  # where that figure is inherited from the parent
        peak = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return peak / 2**30


def report(**figures: object) -> None:
    """End a measurement, adding the `peak` unless it is given."""
    print(_MARK + json.dumps({"peak": peak_gib(), **figures}), flush=True)


def show(*rows: list[str]) -> None:
    say_table(rows, numeric=range(1, len(rows[0])))


class Quiet:
    """A display for training runs that shows nothing."""

    def begin(self, activity: str, total: int | None = None) -> None:
        pass

    def advance(self, amount: int) -> None:
        pass

    def report(self, metrics: dict[str, float]) -> None:
        pass

    def tell(self, text: str) -> None:
        pass
