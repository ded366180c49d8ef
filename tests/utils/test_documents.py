"""Versioned JSON documents, and journals that a kill may have cut short."""

import json
from dataclasses import dataclass

import pytest

from lowroll import LowrollError
from lowroll.utils.documents import DocumentFormat, read_journal


@dataclass(frozen=True)
class Note:
    step: int
    tags: tuple[str, ...] = ()


NOTE = DocumentFormat("a note", Note, version=2, max_bytes=2**20)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_document_opens_as_an_editor_may_save_it(tmp_path, encoding):
    text = json.dumps(NOTE.stamp({"step": 3, "tags": ["é"]}), indent=2, ensure_ascii=False)
    (tmp_path / "note.json").write_text(text, encoding, newline="\r\n")
    assert NOTE.read(tmp_path / "note.json") == Note(3, ("é",))


def test_an_earlier_version_takes_the_defaults_of_later_keys():
    assert NOTE.parse({"format_version": 1, "step": 3}, "it") == Note(3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param('{"format_version": 3}', "is from a later release.*reads up to 2", id="later"),
        pytest.param('{"step": 3}', "is not a note: it lacks 'format_version'", id="no version"),
        pytest.param("[1]", "is not a note: it lacks 'format_version'", id="a list"),
        pytest.param('{"format_version": 1}', "is not a note: it lacks 'step'", id="no step"),
        pytest.param('{"format_version": 1, "step": "x"}', "is not a note: step: ", id="bad type"),
        pytest.param('{"format_version": 1, "st', "is not a note: Unterminated", id="cut short"),
        pytest.param('{"step": 1, "step": 2}', "is not a note: the key 'step' appears", id="twice"),
        pytest.param("[" * 500_000, "is not a note: ", id="too deep"),
        pytest.param(" " * 2**21, "holds more than the limit of 1,048,576", id="too large"),
    ],
)
def test_a_bad_document_is_refused_with_its_name_and_the_cause(tmp_path, text, cause):
    (tmp_path / "note.json").write_text(text)
    with pytest.raises(LowrollError, match=rf"note\.json {cause}"):
        NOTE.read(tmp_path / "note.json")


def test_a_journal_cut_at_any_byte_gives_its_whole_records(tmp_path):
    path = tmp_path / "notes.jsonl"
    text = "".join(f'{{"step": {step}}}\n' for step in range(3))
    for end in range(len(text) + 1):
        path.write_text(text[:end])
        assert [note.step for note in read_journal(path, Note)] == [*range(text[:end].count("}"))]


def test_damage_inside_a_journal_is_refused_with_its_line(tmp_path):
    (tmp_path / "notes.jsonl").write_text('{"step": 0}\n{"st\n{"step": 2}\n')
    with pytest.raises(LowrollError, match="line 2 is damaged"):
        list(read_journal(tmp_path / "notes.jsonl", Note))
