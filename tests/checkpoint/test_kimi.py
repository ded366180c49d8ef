"""Kimi K2 runs without its remote code, its tokenizer included."""

import base64
import json

import pytest

import lowroll
from lowroll import Engine, LowrollError
from lowroll.checkpoint import kimi_tokenizer, load_tokenizer

import folders
import tiny
import vendors
from outside import run_beside
from peers import VLLM

# Each merge after the first three spans a place where Moonshot's rule cuts the text.
MERGES = ["ab", "12", "123", "bC", "34", "1234", "a\xe4"]
RANKS = [bytes([n]) for n in range(256)] + [merge.encode("latin-1") for merge in MERGES]
BOS, END, THINK = len(RANKS), len(RANKS) + 2, len(RANKS) + 9
SETTINGS = {
    "added_tokens_decoder": {
        str(BOS): {"content": "[BOS]", "special": True},
        str(END): {"content": "<|im_end|>", "special": True},
        str(THINK): {"content": "<think>", "special": False},
    },
    "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    "tokenizer_class": "TikTokenTokenizer",
    "bos_token": "[BOS]",
    "eos_token": "<|im_end|>",
}


def write_tokenizer(folder, **changes):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(RANKS))
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenizer_config.json").write_text(json.dumps(SETTINGS | changes))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<|im_end|><think>")
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('remote code ran')")
    return folder


def test_the_tokenizer_splits_and_numbers_as_moonshots_does(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path))
    assert len(tokenizer) == len(RANKS) + 256
    assert tokenizer.encode("abC1234a中") == [256, *b"C", 258, *b"4a", *"中".encode()]
    assert tokenizer.encode(f"<|reserved_token_{BOS + 1}|>") == [BOS + 1]
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "ab"}], return_dict=False)
    assert (ids, tokenizer.eos_token_id) == ([256, END, THINK], END)
    assert tokenizer.decode(ids, skip_special_tokens=True) == "ab<think>"


@pytest.mark.peer
def test_tiktoken_gives_the_same_ids(tmp_path):
    text = "He'd say: HTTPServer's abC  1234567\r\n\n a中文,ひらがな漢字 Éa\u0301b\t\U0001f600 ab  "
    program = (
        "import sys, tiktoken, tiktoken.load as load; ranks = load.load_tiktoken_bpe(sys.argv[1]);"
        "print(tiktoken.Encoding('', pat_str=sys.argv[2], mergeable_ranks=ranks, special_tokens={})"
        ".encode(sys.argv[3]))"
    )
    arguments = write_tokenizer(tmp_path) / "tiktoken.model", kimi_tokenizer._PATTERN, text
    theirs = run_beside(VLLM, "-c", program, *arguments, TIKTOKEN_CACHE_DIR="")
    assert load_tokenizer(tmp_path).encode(text) == json.loads(theirs)


def test_a_damaged_tokenizer_is_named(tmp_path):
    write_tokenizer(tmp_path, added_tokens_decoder={"7": {"content": "[BOS]"}})
    with pytest.raises(LowrollError, match=rf"added_tokens_decoder\.7 is .* are {BOS} to"):
        load_tokenizer(tmp_path)
    for text, message in (("version https://git-lfs\n", "Line 1 of"), ("YQ== 1", "count up")):
        (tmp_path / "tiktoken.model").write_text(text)
        with pytest.raises(LowrollError, match=message):
            load_tokenizer(tmp_path)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_conversion_keeps_the_model_type_and_generates_from_text(shared, tmp_path):
    files = vendors.write(shared, "moonshotai--Kimi-K2-Instruct", tmp_path)
    out = folders.convert(write_tokenizer(files.folder), tmp_path / "out", "nvfp4")
    assert json.loads((out / "config.json").read_text())["model_type"] == "kimi_k2"
    assert lowroll.plan(out).model_type == "deepseek_v3"
    (rollout,) = Engine(out).generate(["x=7"], max_tokens=2, ignore_eos=True)
    assert rollout.prompt_ids == list(b"x=7")
    tiny.tokenizer().save_pretrained(files.twin)  # Others publish it with an ordinary tokenizer.
    assert load_tokenizer(files.twin).encode("ab") == [tiny.MERGED]
