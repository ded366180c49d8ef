"""Tests that docs/verl-settings.md names settings that exist, with their true defaults."""

import re
import tomllib
from pathlib import Path

from lowroll.train.config_loader import load_config

PAGE = (Path(__file__).parents[2] / "docs/verl-settings.md").read_text(encoding="utf-8")
DEFAULTS = load_config(None, ["model=m", "task.name=gsm8k"]).flatten()


def table_rows():
    """Yield each row of the page's tables, as a dictionary by the table's header."""
    for table in re.findall(r"(?:^\|.*\n)+", PAGE, flags=re.MULTILINE):
        lines = (line.split("|")[1:-1] for line in table.splitlines())
        header, _, *rows = ([cell.strip() for cell in cells] for cells in lines)
        yield from (dict(zip(header, row, strict=True)) for row in rows)


def keys_in(text):
    return re.findall(r"`([\w.]+)(?: = [^`]*)?`", text)


def test_every_lowroll_key_exists():
    in_tables = {key for row in table_rows() for key in keys_in(row.get("lowroll", ""))}
    sections = tuple(key.partition(".")[0] + "." for key in DEFAULTS if "." in key)
    anywhere = {key for key in keys_in(PAGE) if key.startswith(sections)}
    assert len(in_tables) > 40
    assert in_tables | anywhere <= DEFAULTS.keys()


def test_the_defaults_that_differ_are_lowrolls():
    rows = [row for row in table_rows() if "lowroll's default" in row]
    assert rows
    for row in rows:
        (key,) = keys_in(row["lowroll"])
        default = row["lowroll's default"].strip("`")
        assert DEFAULTS[key] == tomllib.loads(f"value = {default}")["value"], key


def test_the_example_is_a_valid_configuration(tmp_path):
    path = tmp_path / "run.toml"
    path.write_text(re.search(r"```toml\n(.*?)```", PAGE, flags=re.DOTALL)[1])
    assert load_config(path).grpo.clip_ratio_high == 0.2
