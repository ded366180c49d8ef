"""Prompt files give the same prompts however they were saved, or a refusal that names the cause."""

import codecs
import csv
import gzip
import io
import json
import os
import sys
import warnings
from pathlib import Path

import pyarrow
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from lowroll import LowrollError
from lowroll.tasks import read_rows
from lowroll.tasks.readers import limits, textfile

PROMPTS = ["What is 2 + 2?", "Add 1, 2; halve it.", '"Less is more": who?', "Café at 5 €?"]
RECORDS = [{"id": n, "prompt": prompt, "answer": "4"} for n, prompt in enumerate(PROMPTS)]
SYSTEM = {"role": "system", "content": "Be brief: } {"}
USER = {"role": "user", "content": "What's 2 + 2?"}
ASSISTANT = {"role": "assistant", "content": "4"}


def read_prompts(path, column=None):
    return [row.prompt for row in read_rows(path, column)]


def table(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def json_lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def parquet_file(**columns):
    data = io.BytesIO()
    parquet.write_table(pyarrow.table(columns), data)
    return data.getvalue()


ROWS = [list(RECORDS[0]), *(list(record.values()) for record in RECORDS)]
TABLES = {
    "one.csv": table([row[1:2] for row in ROWS]),
    "commas.csv": table(ROWS),
    "semicolons.csv": table(ROWS, ";"),
    "pipes.csv": table(ROWS, "|", quoting=csv.QUOTE_ALL),
    "tabs.tsv": table(ROWS, "\t"),
}
FILES = TABLES | {
    "lines.txt": "\n".join(PROMPTS) + "\n",
    "excel.txt": table(ROWS, "\t"),
    "records.json": json.dumps(RECORDS, ensure_ascii=False, indent=2) + "\n",
    "records.jsonl": json_lines(*RECORDS),
    "no-ending": json_lines(*RECORDS),
}
ENCODERS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-16-be unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "ctrl-z": lambda text: text.encode() + b"\x1a",
    "fenced": lambda text: f"```text\n{text}```\n".encode(),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def save_and_read(name, content, column=None):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_prompts(folder / name, column)

    return save_and_read


@pytest.fixture
def refusal(read):
    def message(name, content, column=None):
        with pytest.raises(LowrollError) as caught:
            read(name, content, column)
        return str(caught.value)

    return message


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("name", FILES)
def test_how_a_file_was_saved_changes_nothing(read, name, encoder):
    assert read(name, ENCODERS[encoder](FILES[name])) == PROMPTS


@pytest.mark.parametrize(
    "title",
    ["Week 3", "Week 3,,\n,,", "Questions", "Questions, set 1", "Maths, March, 2024", "sep=;"],
)
@pytest.mark.parametrize("name", TABLES)
def test_a_title_changes_nothing(read, name, title):
    assert read(name, f"{title}\n{TABLES[name]}") == PROMPTS


@pytest.mark.parametrize("name", [*TABLES, "lines.txt", "records.jsonl"])
def test_files_joined_end_to_end(read, name):
    assert read(name, FILES[name].encode("utf-8-sig") * 2) == PROMPTS * 2


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.csv", "prompt\nAdd 1, 2 and 3\n", ["Add 1, 2 and 3"]),
        (
            "a.csv",
            "prompt\nWhy?\nDefine: a, input, b\nHow?",
            ["Why?", "Define: a, input, b", "How?"],
        ),
        ("a.csv", "prompts\nWhy?\ntext\n", ["Why?", "text"]),
        ("a.csv", "Prompt\nid,prompt\n1,Why?\n", ["Why?"]),
        ("a.csv", ",prompt\n0,text\n1,Why?\n", ["text", "Why?"]),
        ("a.csv", "kind,prompt\nquestion,Why?\n", ["Why?"]),
        ("a.csv", 'id, Question \n1, "Why, then?"\n', ["Why, then?"]),
        ("a.csv", 'prompt,"answer\n(short)"\n"One\r\n\r\ntwo",3\n', ["One\n\ntwo"]),
        ("a.csv", "id,prompt\n1,Why?,\n,,\n2,How?,\n", ["Why?", "How?"]),
        ("a.csv", "prompt,note\nWhy?\nHow?,x\n", ["Why?", "How?"]),
        ("a.tsv", 'id\tprompt\n1\t"Hi," he said\n2\t"Bye"\n', ['"Hi," he said', '"Bye"']),
        ("a.tsv", 'prompt\n"Hi," he said\n', ['"Hi," he said']),
        ("a.txt", "Question, then answer\n[1] Why?\n", ["Question, then answer", "[1] Why?"]),
        ("a.txt", "PAR1 is what?\n", ["PAR1 is what?"]),
        ("a.txt", " e\u0301\xa0a\u2028b \n", ["e\u0301\xa0a\u2028b"]),
        ("a.json", '["Why? ", null, "", "How?"]', ["Why? ", "How?"]),
        ("a.json", '{"name": "x", "prompts": ["Why?"], "tags": ["a"]}', ["Why?"]),
        ("a.json", '{"data": [{"question": "Why?"}], "tags": ["a"]}', ["Why?"]),
        ("a.json", '{"anything": ["Why?", "How?"]}', ["Why?", "How?"]),
        ("a.json", '{"id": {"0": 7, "1": 8}, "prompt": {"0": "A", "1": "B"}}', ["A", "B"]),
        ("a.jsonl", '{"": "Why?"}\n"How?"', ["Why?", "How?"]),
        ("a.jsonl", '{"prompt": "Why?", "tags": ["a"]}', ["Why?"]),
        ("a.jsonl", '{"body": "Why?"},\n{\n"body": "How?"\n}', ["Why?", "How?"]),
        ("a.jsonl", '{"id": null, "prompt": ""}\n{"question": "A", "Prompt": "B"}', ["B"]),
    ],
)
def test_each_layout_gives_its_prompts(read, name, text, prompts):
    assert read(name, text) == prompts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "prompt,Body\nx,Why?\n"),
        ("a.csv", "Author,Kim\nid,body\n1,Why?\n"),
        ("a.txt", "id;body\n1;Why?\n"),
        ("a.txt", '{"body": "Why?"}'),
        ("a.jsonl", '{"prompt": "x", "body": "Why?"}'),
        ("a.json", '{"data": [{"id": 1, "body": "Why?"}]}'),
        ("a.json", '{"body": [{"prompt": "Why?"}], "rest": [{"prompt": "x"}]}'),
        pytest.param("a.parquet", parquet_file(prompt=["x"], body=["Why?"]), id="parquet"),
    ],
)
def test_a_named_column_is_found_in_every_layout(read, name, content):
    assert read(name, content, "body") == ["Why?"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps([SYSTEM, USER])),
        ("a.json", json.dumps([[SYSTEM, USER]])),
        ("a.jsonl", json_lines({"messages": [SYSTEM, USER, ASSISTANT]})),
        ("a.csv", table([["prompt"], [json.dumps([SYSTEM, USER])]])),
        ("a.csv", table([["id", "prompt"], [1, repr([SYSTEM, USER])]])),
        ("a.csv", table([["id", "prompt"], [1, f"[{SYSTEM}\n {USER}]"]])),
    ],
    ids=["alone", "in a list", "with an answer", "JSON cell", "Python cell", "NumPy cell"],
)
@pytest.mark.filterwarnings("ignore:.*fine-tuning file's answer")
def test_a_chat_is_read_in_every_layout(read, name, text):
    assert read(name, text) == [[SYSTEM, USER]]


@pytest.mark.parametrize("name", ["train.parquet", "no-ending"])
def test_verls_parquet_files_are_read_without_their_padding(read, name):
    chats = [[SYSTEM, USER], [USER | {"name": "Kim"}]]
    data = parquet_file(
        data_source=["gsm8k", None, "gsm8k"],
        prompt=[chats[0], None, chats[1]],
        reward_model=[{"ground_truth": "4"}, None, {"ground_truth": "4"}],
        __index_level_0__=[0, 1, 2],
    )
    assert read(name, data) == chats


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", " \n", " holds no prompts."),
        ("a.csv", "id,prompt\n", " holds no prompts."),
        ("a.json", "[]", " holds no prompts."),
        ("a.txt", "A first line\nand a\0 second", ", line 2: a NUL byte is not text."),
        ("a.txt", "{\\rtf1 Why?}", " is rich text."),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", " is a Git LFS pointer."),
        ("a.csv", "Why?\nHow?\n", ": cannot tell which column holds the prompts; found 'Why?'."),
        (
            "a.csv",
            "Title\nid;body\n1;x\n",
            ": cannot tell which column holds the prompts; found 'id'",
        ),
        ("a.csv", "kind,body\nquestion,Why?\ntext,How?\n", ", line 1: cannot tell which column"),
        ("a.csv", "prompt,prompt\na,b\n", ", line 1: any of 'prompt', 'prompt' may hold"),
        ("a.csv", 'id,prompt\n1,"a\nb"\n\n2,\n', ", line 5: the prompt is empty."),
        ("a.csv", "```\nid,prompt\n1,\n```", ", line 3: the prompt is empty."),
        ("a.csv", "id,prompt\n1,Add 1, 2\n", ", line 2: 3 cells under a header of 2."),
        ("a.csv", "prompt,note\nWhy?,\nAdd 1, 2,\n", ", line 3: 3 cells under a header of 2."),
        ("a.csv", 'id,prompt\n1,a\n2,"Why?\n3,b\n', ", line 3: a quoted cell does not end"),
        ("a.tsv", 'id\tprompt\n1\t"a\nb"\n2\t"Wh', ", line 4: a quoted cell does not end"),
        ("a.tsv", 'id\tprompt\n1\t"a ""b"""\n2\t"Wh', ", line 3: a quoted cell does not end"),
        ("a.csv", "prompt\n[{'role': 'user', 'cont", ", line 2: the prompt starts as a list"),
        ("a.jsonl", '"a"\n{"prompt": "b\n{"prompt": "c"}', ", line 2: the value that starts here"),
        (
            "a.jsonl",
            '{"answer": 1}\n{"prompt": "b", "answer": 2}',
            ", line 1: no column is named 'prompt'",
        ),
        ("a.jsonl", '{"prompt": "a"}\n{"text": "b"}', ", line 2: no column is named 'prompt'"),
        ("a.jsonl", '{"prompt": "a"}\n"b"', ", line 2: this is not an object"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', ", line 1: an object has two values for"),
        (
            "a.jsonl",
            '{"instruction": "a", "input": "b"}',
            ", line 1: any of 'instruction', 'input'",
        ),
        ("a.jsonl", '{"body": "a", "tags": ["b"]}', ", line 1: cannot tell which column"),
        ("a.json", '{"text": "a", "data": [{"prompt": "b"}]}', ", line 1: either 'text' or 'data'"),
        ("a.json", '["a", 7]', ", item 2: a prompt is text, or a list of messages"),
        ("a.json", '["\\ud83d"]', ", item 1: the prompt holds half a character"),
        ("a.json", json.dumps([USER, {"role": "user"}]), ", line 1: message 2 needs a role"),
        ("a.json", json.dumps([ASSISTANT]), ", line 1: the prompt is empty."),
    ],
)
def test_a_refusal_names_the_file_the_place_and_the_cause(refusal, name, text, cause):
    assert name + cause in refusal(name, text)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", b"Why?\n" + "なぜ、ですか".encode("shift_jis"), " is not UTF-8 text."),
        ("a.txt", b"Why?\n" + "Почему?".encode("cp1251"), ", line 2: this is not UTF-8 text."),
        ("a.txt", "a\n上\nc".encode("utf-16")[:-1], ", line 1: this is not UTF-16 text."),
        ("a.jsonl.gz", gzip.compress(b'"Why?"'), " is compressed with gzip."),
        ("a.xlsx", b"PK\x03\x04\x14\0", " is a workbook"),
        ("a.parquet", parquet_file(prompt=["a"])[:-9], " is not a whole Parquet file"),
        ("a.parquet", parquet_file(id=[1, 2], prompt=["a", None]), ", row 2: the prompt is empty."),
    ],
    ids=[
        "Shift JIS",
        "Cyrillic",
        "cut UTF-16",
        "gzip",
        "workbook",
        "cut Parquet",
        "gap in Parquet",
    ],
)
def test_bytes_that_cannot_be_read_are_refused_with_the_cause(refusal, name, data, cause):
    assert name + cause in refusal(name, data)


@pytest.mark.parametrize("name", ["commas.csv", "records.json", "records.jsonl"])
def test_a_misspelt_column_gets_a_suggestion(refusal, name):
    assert refusal(name, FILES[name], "promt").endswith(
        "no column is named 'promt'; found 'id', 'prompt', 'answer'. Did you mean 'prompt'?"
    )


@pytest.mark.parametrize("name", ["missing.txt", "."])
def test_a_path_that_is_not_a_file(tmp_path, name):
    with pytest.raises(LowrollError, match="Cannot read the prompt file"):
        read_prompts(tmp_path / name)


def test_parquet_without_pyarrow(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "`parquet` extra" in refusal("a.parquet", b"")


def test_a_guess_comes_with_a_warning(read):
    with pytest.warns(UserWarning, match="reading it as Windows-1252"):
        assert read("a.csv", TABLES["semicolons.csv"].encode("cp1252")) == PROMPTS
    with pytest.warns(UserWarning, match="starts like JSON"):
        assert read("a.txt", '{"a": 1} means what?') == ['{"a": 1} means what?']


def test_the_warning_shows_a_wrong_guess(read):
    with pytest.warns(UserWarning, match=r"Windows-1252, as in 'Êòî\?'"):
        read("a.txt", b"Why?\n" + "Кто?".encode("cp1251"))


# Most of these look like a wrong encoding to a detector that scores the text.
WESTERN = ["Hi!", "23+48=", "$x^{2}$", "f(*a)", "charset=cp1252", "é ", "¿", "5 €", " ", "\n"]
UNICODE = [*WESTERN, "\x1b[0m", "∀x∈A", "計算", "なぜ", "왜", "Почему", "ما", "😀", "👋🏽"]


def texts_of(pieces):
    lines = st.lists(st.sampled_from(pieces), max_size=12).map("".join)
    return st.builds(str.__mul__, lines, st.sampled_from([1, 2, 300]))


@pytest.mark.parametrize(
    ("bom", "encoding"),
    [
        ("", "utf-8"),
        *(("\ufeff", f"utf-{kind}") for kind in ("8", "16-le", "16-be", "32-le", "32-be")),
    ],
)
@settings(max_examples=200)
@given(text=texts_of(UNICODE))
@example(text="Hi!\n")
def test_unicode_is_decoded_exactly_and_without_a_warning(bom, encoding, text):
    with warnings.catch_warnings(action="error"):
        assert textfile.decode((bom + text).encode(encoding), Path("a")) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@given(text=texts_of(UNICODE).map("Q: {}".format))
def test_utf_16_that_starts_in_ascii_needs_no_byte_order_mark(encoding, text):
    assert textfile.decode(text.encode(encoding), Path("a")) == text


@settings(max_examples=200)
@given(texts_of(WESTERN))
def test_windows_1252_is_decoded_exactly(text):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert textfile.decode(text.encode("cp1252"), Path("a")) == text
    assert len(caught) == (not text.isascii())


def test_a_cell_may_outgrow_the_csv_modules_limit(read):
    limit = csv.field_size_limit()
    assert read("a.csv", "prompt\n" + "a" * (limit + 1)) == ["a" * (limit + 1)]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("name", [*FILES, "a.parquet"])
def test_the_limit_on_rows(read, refusal, monkeypatch, name):
    content = FILES.get(name) or parquet_file(prompt=PROMPTS)
    monkeypatch.setattr(limits, "MAX_ROWS", 4)
    assert read(name, content) == PROMPTS
    monkeypatch.setattr(limits, "MAX_ROWS", 3)
    assert "the limit of 3 rows" in refusal(name, content)


def test_the_limit_on_size(read, refusal, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 2000)
    assert read("a.txt", "a" * 2000) == ["a" * 2000]
    assert "the limit of 2,000 bytes" in refusal("a.txt", "a" * 2001)
    packed = parquet_file(prompt=["a" * 100] * 100)
    assert len(packed) < 2000
    assert "the limit of 2,000 bytes" in refusal("a.parquet", packed)


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/fd")
def test_the_limit_on_size_holds_for_a_pipe(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 10)
    outlet, inlet = os.pipe()
    os.write(inlet, b"a" * 11)
    os.close(inlet)
    with os.fdopen(outlet), pytest.raises(LowrollError, match="the limit of 10 bytes"):
        read_prompts(Path(f"/dev/fd/{outlet}"))


def test_the_limit_on_nesting(read, refusal, monkeypatch):
    assert "nested too deeply" in refusal("a.json", "[" * 200_000)
    chat = [{"role": "user", "content": [{"type": "text", "text": "Why?"}]}]
    monkeypatch.setattr(limits, "MAX_NESTING", 4)
    assert read("a.json", json.dumps(chat)) == [chat]
    monkeypatch.setattr(limits, "MAX_NESTING", 3)
    assert "the limit of 3 levels" in refusal("a.json", json.dumps(chat))


PIECES = st.sampled_from([*'ab ,;|\t\n"\\é中😀', "text", "input", "questions"])
TEXTS = st.lists(PIECES, max_size=8).map(lambda pieces: f"<{''.join(pieces)}>")


@given(st.lists(TEXTS, min_size=1), st.sampled_from(",;\t|"), st.sampled_from([1, 2]))
def test_what_the_csv_module_writes_is_read_back(read, prompts, delimiter, width):
    rows = [[prompt, "note"][:width] for prompt in ["prompt", *prompts]]
    assert read("a.csv", table(rows, delimiter)) == prompts


@given(st.lists(st.text().map("<{}>".format), min_size=1), st.sampled_from(["utf-8", "utf-16"]))
def test_what_the_json_module_writes_is_read_back(read, prompts, encoding):
    text = json_lines(*({"id": 1, "prompt": prompt} for prompt in prompts))
    assert read("a.jsonl", text.encode(encoding)) == prompts


def test_gsm8ks_questions_are_read_unchanged(shared):
    path = shared / "data" / "gsm8k" / "test.jsonl"
    questions = [json.loads(line)["question"] for line in path.read_bytes().splitlines()]
    assert len(questions) == 1319
    assert read_prompts(path) == questions
