"""The columns beside the prompts read alike however the file was saved."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from transformers import AutoTokenizer

from lowroll import LowrollError
from lowroll.chat import NO_OPTIONS
from lowroll.rewards.binding import ANSWER
from lowroll.rewards.scoring import RewardColumns
from lowroll.tasks import read_rows
from lowroll.tasks.problems import read_dataset
from lowroll.tasks.readers import jsonfile, limits, literals

import tiny


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


RECORDS = [
    {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": f'What\'s {number}, "really"?'}],
        "level": number,
        "weight": number / 4,
        "is_hard": number > 1,
        "code": f"00{number}",
        "tests": ["a, b", "c"][:number],
        "reward_model": {"style": "rule", "ground_truth": str(41 + number)},
        "extra_info": {"index": number, "source": {"name": "Café"}},
        "tools": [tool(f"f{number}", **{"ab"[number - 1]: {"type": "integer"}})],
        "chat_template_kwargs": [{"enable_thinking": False}, {"style": "brief"}][number - 1],
    }
    for number in (1, 2)
]


def flatten(record, prefix=""):
    """Flatten a record as pandas' json_normalize does."""
    flat = {}
    for key, value in record.items():
        is_split = isinstance(value, dict) and key != "chat_template_kwargs"
        flat |= flatten(value, f"{prefix}{key}.") if is_split else {prefix + key: value}
    return flat


def as_table(path, records, spell=json.dumps, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(records[0]), **dialect)
        writer.writeheader()
        for record in records:
            writer.writerow({k: v if isinstance(v, str) else spell(v) for k, v in record.items()})


def as_json(path, document):
    path.write_text(json.dumps(document))


def as_parquet(path, records, **options):
    parquet.write_table(pyarrow.Table.from_pylist(records), path, **options)


def as_strings(record):
    return {
        k: json.dumps(v) if isinstance(v, dict) or k == "tools" else v for k, v in record.items()
    }


WRITERS = {
    "lines.jsonl": lambda path: path.write_text("\n".join(map(json.dumps, RECORDS))),
    "records.json": lambda path: as_json(path, RECORDS),
    "wrapped.json": lambda path: as_json(path, {"data": RECORDS}),
    "flat.json": lambda path: as_json(path, list(map(flatten, RECORDS))),
    "lists.json": lambda path: as_json(path, {k: [r[k] for r in RECORDS] for k in RECORDS[0]}),
    "pandas.json": lambda path: as_json(
        path, {key: {i: r[key] for i, r in enumerate(RECORDS)} for key in RECORDS[0]}
    ),
    "structs.parquet": lambda path: as_parquet(path, RECORDS),
    "groups.parquet": lambda path: as_parquet(path, RECORDS, row_group_size=1),
    "plain.parquet": lambda path: as_parquet(path, RECORDS, use_dictionary=False),
    "strings.parquet": lambda path: as_parquet(path, list(map(as_strings, RECORDS))),
    "flat.parquet": lambda path: as_parquet(path, list(map(flatten, RECORDS))),
    "json.csv": lambda path: as_table(path, RECORDS),
    "python.csv": lambda path: as_table(path, RECORDS, repr),
    "flat.csv": lambda path: as_table(path, list(map(flatten, RECORDS))),
    "excel.csv": lambda path: as_table(path, RECORDS, encoding="utf-8-sig", delimiter=";"),
    "unicode.txt": lambda path: as_table(path, RECORDS, encoding="utf-16", delimiter="\t"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_columns_read_alike_however_the_file_was_saved(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    data = read_dataset(path, None, "reward_model.ground_truth", NO_OPTIONS)
    for problem, record in zip(
        data.problems(RewardColumns(set(data.columns))), RECORDS, strict=True
    ):
        expected = dict(record)
        assert problem.row.prompt == expected.pop("prompt")
        assert problem.row.chat.tools == expected.pop("tools")
        assert problem.row.chat.chat_template_kwargs == expected.pop("chat_template_kwargs")
        expected["answer"] = expected["ground_truth"] = record["reward_model"]["ground_truth"]
        assert repr({key: problem.values[key] for key in expected}) == repr(expected)
    assert [row.prompt for row in read_rows(path, "extra_info.source.name")] == ["Café", "Café"]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "", "-2.5"], [1, None, -2.5]),
        (["1", "007"], ["1", "007"]),
        (["1.50", "nan"], ["1.50", "nan"]),
        (["1.5E+03", "1e-07"], [1500.0, 1e-7]),
        (["1_000"], ["1_000"]),
        (["TRUE", "false"], [True, False]),
        (["[1, 2]", "[1, 2)"], ["[1, 2]", "[1, 2)"]),
        (["{1, 2}"], ["{1, 2}"]),
        (["['a' 'b'\n 'c']"], [["a", "b", "c"]]),
        (["{'a': array(['array(', 'y'], dtype=object)}"], [{"a": ["array(", "y"]}]),
    ],
)
def test_a_tables_column_takes_the_type_that_all_its_cells_have(cells, values):
    assert repr(literals.infer_column_type(cells, "It")) == repr(values)


@pytest.mark.parametrize("odd", ["1000,5", "1,000.5", "1.50", "n/a"])
def test_numbers_that_stay_text_are_warned_of(odd):
    with pytest.warns(UserWarning, match=f"It is read as text, since '{odd}' is not a plain"):
        assert literals.infer_column_type(["1", odd, "2"], "It") == ["1", odd, "2"]


def test_the_case_of_the_usual_headers_does_not_matter(tmp_path):
    (path := tmp_path / "a.csv").write_text("PROMPT,Data_Source,REWARD_MODEL.GROUND_TRUTH\nHi,x,4")
    (problem,) = read_dataset(path, None, None, NO_OPTIONS).problems(
        RewardColumns({"ground_truth"})
    )
    assert problem.values == {"data_source": "x", "ground_truth": "4"}


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("a '\"\\{}[],\n", max_size=6),
    lambda inner: (
        st.lists(inner, max_size=5) | st.dictionaries(st.text("a',\""), inner, max_size=5)
    ),
    max_leaves=20,
)


@given(st.lists(VALUES, max_size=5))
def test_what_python_and_json_print_is_read_back(value):
    assert literals.parse(repr(value)) == literals.parse(json.dumps(value)) == value


def longest(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return max([len(items), *map(longest, items)])


@given(st.lists(VALUES, max_size=5), st.sampled_from([None, 1]))
def test_json_is_refused_exactly_when_a_list_or_an_object_is_too_long(value, indent):
    text = json.dumps(value, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "MAX_ROWS", 3)
        if longest(value) <= 3:
            assert [each for _, each in jsonfile.iter_values(text, Path("a"))] == [value]
        else:
            with pytest.raises(LowrollError, match="limit of 3 rows"):
                next(jsonfile.iter_values(text, Path("a")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"prompt": "a", "tools": "[{\\"type"}', "line 1: tools starts as a list"),
        ('{"prompt": "a", "tools": [{}, 3]}', "line 1: Tool 1 is of type int"),
        (
            '{"prompt": "a", "chat_template_kwargs": {"chat_template": "x"}}',
            "line 1: chat_template",
        ),
        ('{"prompt": "a", "gold": 1}\n{"prompt": "b"}', "line 2: no column is named 'gold'"),
        ('{"prompt": ["a", "b"], "gold": [1]}', "has 2 prompts, and 1 values of 'gold'"),
    ],
)
def test_a_bad_column_is_refused_with_its_place(tmp_path, text, message):
    (path := tmp_path / "a.json").write_text(text)
    with pytest.raises(LowrollError, match=message):
        read_dataset(path, None, "gold" if "gold" in text else None, NO_OPTIONS)


@pytest.mark.parametrize("cell", ["a hammer", "[none] yet", "{'search': True}"])
def test_a_column_that_only_shares_the_name_of_tools_is_left_out(tmp_path, cell):
    (path := tmp_path / "a.csv").write_text(f"prompt,tools\nWhy?,{cell}\n")
    with pytest.warns(UserWarning, match="'tools' holds no lists of JSON objects"):
        assert read_rows(path)[0].chat.tools is None


@pytest.mark.parametrize(
    "document",
    [
        {"prompt": ["a", "b"], "Answer": [1, 2], "tools": [tool("f")]},
        {"data": [{"prompt": "a"}, {"prompt": "b"}], "Answer": [1, 2], "tools": [tool("f")]},
        [
            {"prompt": "a", "Answer": 1, "tools": [tool("f")]},
            {"prompt": "b", "answer": 2, "tools": [tool("f")]},
        ],
    ],
    ids=["columns", "beside the records", "in either case"],
)
def test_answers_are_numbers_except_in_lowrolls_own_form(tmp_path, document):
    as_json(path := tmp_path / "a.json", document)
    wanted = RewardColumns({ANSWER, "Answer", "answer", "ground_truth"})
    _, second = read_dataset(path, None, "answer", NO_OPTIONS).problems(wanted)
    assert second.values == {ANSWER: "2", "Answer": 2, "answer": 2, "ground_truth": 2}
    assert second.row.chat.tools == [tool("f")]


def test_a_bad_column_stops_only_a_reward_that_names_it(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt,note,note,reward_model\nWhy?,a,b,[old] one\n")
    data = read_dataset(path, None, None, NO_OPTIONS)
    with pytest.warns(UserWarning, match="is given None for 'note'"):
        (problem,) = data.problems(RewardColumns(set(), {"note", "reward_model"}))
    assert problem.values == {"reward_model": "[old] one"}
    with pytest.raises(LowrollError, match="two columns are named 'note'"):
        data.problems(RewardColumns({"note"}))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Save a model whose chat template shows the tools and two variables."""
    folder = tiny.save(tiny.model("llama"), tmp_path_factory.mktemp("m"))
    tokenizer = tiny.tokenizer()
    shown = "{% if tools %}{{ tools | tojson }}{% endif %}{{ enable_thinking }}{{ style }}"
    tokenizer.chat_template = shown + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    return folder


def prompt_ids(result):
    assert result.returncode == 0, result.stderr
    return [rollout["prompt_ids"] for rollout in json.loads(result.stdout)["rollouts"]]


def test_a_prompt_is_the_template_applied_to_the_row_as_written(command, model):
    as_parquet(Path("a.parquet"), RECORDS)
    apply = AutoTokenizer.from_pretrained(model).apply_chat_template
    expected = [
        apply(r["prompt"], r["tools"], add_generation_prompt=True, **r["chat_template_kwargs"])
        for r in RECORDS
    ]
    result = command("generate", model, "--prompts", "a.parquet", "--max-tokens", 1, "--json")
    assert prompt_ids(result) == [each["input_ids"] for each in expected]


def test_a_begun_assistant_message_is_dropped_with_a_warning_or_continued(command, model):
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Well,"}]
    as_json(Path("a.json"), [chat, chat[:1]])
    arguments = ("generate", model, "--prompts", "a.json", "--max-tokens", 1, "--json")
    dropped = command(*arguments)
    assert "a.json, item 1: the assistant's message at the end" in dropped.stderr
    first, second = prompt_ids(dropped)
    continued = command(*arguments, "--continue-final-message")
    assert first == second
    assert prompt_ids(continued) == [first + tiny.tokenizer().encode("Well,"), second]
    assert "Warning" not in continued.stderr


_MEASURE = """
import sys, psutil
from pathlib import Path
from lowroll import LowrollError
from lowroll.tasks import read_rows
import pyarrow.compute, pyarrow.parquet
me = psutil.Process()
me.rlimit(psutil.RLIMIT_DATA, (me.memory_info().data + 2**31,) * 2)
for name in sys.argv[1:]:
    try:
        read_rows(Path(name))
    except LowrollError as error:
        print(error)
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's data")
def test_files_past_the_limits_are_refused_within_2_gib(tmp_path):
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 500, ["a" * 10**7])
    messages = pyarrow.StructArray.from_arrays([repeated], ["content"])
    for name, column in {
        "a": repeated,
        "b": pyarrow.ListArray.from_arrays([0, 500], messages),
    }.items():
        table, path = pyarrow.table({"prompt": column}), tmp_path / f"{name}.parquet"
        options = {"store_schema": False, "dictionary_pagesize_limit": 2**30}
        parquet.write_table(table, path, compression="zstd", **options)
        assert path.stat().st_size < 2000
    (tmp_path / "c.json").write_text("[" + ",".join(['{"text":"ab"}'] * 15_000_000) + "]")
    names = ["a.parquet", "b.parquet", "c.json"]
    result = subprocess.run(
        [sys.executable, "-c", _MEASURE, *names], cwd=tmp_path, capture_output=True, text=True
    )
    (tmp_path / "c.json").unlink()
    assert result.stdout.splitlines() == [
        "a.parquet holds more than the limit of 1,073,741,824 bytes; split it.",
        "b.parquet holds more than the limit of 1,073,741,824 bytes; split it.",
        "c.json holds more than the limit of 5,000,000 rows; split it.",
    ], result.stderr
