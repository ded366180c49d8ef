"""Importing what a user names as `package.module:name` or `file.py:name`."""

import importlib.util
import sys
import zlib
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any


def import_object(name: str) -> Any:
    """Import an object by its name. The user's code may raise anything."""
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    file = Path(source).expanduser()
    is_file = source.endswith(".py")
    # It can import its neighbours, as under `python file.py` and `python -m module`.
    if (folder := str(file.resolve().parent if is_file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    module = _run_file(file) if is_file else importlib.import_module(source)
    return reduce(getattr, attribute.split("."), module)


def _run_file(file: Path) -> ModuleType:
    """Run a file as a module, unless it has been. Every process gives it the same name."""
    path = str(file.resolve())
    spec = importlib.util.find_spec(file.stem) if file.stem.isidentifier() else None
    # Under its own name, its functions can be pickled for a pool of processes of its own.
    if not (spec and spec.origin == path):
        name = f"lowroll_file_{zlib.crc32(bytes(file.resolve())):08x}"
        spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    if spec.name not in sys.modules:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(file.read_bytes(), file, "exec"), vars(module))
        except BaseException:
            del sys.modules[spec.name]
            raise
    return sys.modules[spec.name]
