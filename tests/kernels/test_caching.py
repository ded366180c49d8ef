"""The kernel cache's key covers all that is compiled in."""

import ast
import shutil
from pathlib import Path

import pytest

import lowroll
from lowroll.kernels import caching

PACKAGE = Path(lowroll.__file__).parent
# Kernels take no constant or table from these.
PLUMBING = ("lowroll.errors", "lowroll.utils")


def file_of(module):
    path = PACKAGE.parent.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def imported_files(path):
    """Yield the files of lowroll that one imports. An imported name may itself be a module."""
    for node in ast.walk(ast.parse(path.read_text())):
        module = node.module if isinstance(node, ast.ImportFrom) else ""
        if module.startswith("lowroll") and not module.startswith(PLUMBING):
            for alias in node.names:
                submodule = file_of(f"{module}.{alias.name}")
                yield submodule if submodule.is_file() else file_of(module)


def sources_of(backend):
    """Return a backend's files, and all that they import directly or not."""
    sources = set()
    pending = set((PACKAGE / "kernels" / backend).glob("*.py"))
    while pending:
        sources |= pending
        pending = {file for path in pending for file in imported_files(path)} - sources
    return {path.relative_to(PACKAGE).as_posix() for path in sources}


@pytest.fixture
def changes_key(tmp_path, monkeypatch):
    """A function that edits a file in a copy of lowroll, and says whether the key changed."""
    copy = shutil.copytree(PACKAGE, tmp_path / "copy", ignore=lambda *_: ["__pycache__"])
    monkeypatch.setattr(caching, "_ROOT", copy)

    def edit(backend, source):
        before = caching.cache_folder(backend, "")
        with (copy / source).open("a") as file:
            file.write("# edited\n")
        return caching.cache_folder(backend, "") != before

    return edit


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_an_edit_to_anything_that_a_backend_imports_changes_its_key(changes_key, backend):
    sources = sources_of(backend)
    assert {"formats/scheme.py", "routing.py", "kernels/interface.py"} <= sources
    assert [source for source in sources if not changes_key(backend, source)] == []


def test_an_edit_elsewhere_recompiles_nothing(changes_key):
    assert not changes_key("cpu", "errors.py")
    assert not changes_key("cpu", "kernels/triton/matmul.py")


def test_the_compilers_version_is_part_of_the_key():
    assert caching.cache_folder("cpu", "1") != caching.cache_folder("cpu", "2")
