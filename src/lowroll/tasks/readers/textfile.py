"""Decoding a text file, however it was saved."""

import json
import re
import warnings
from pathlib import Path

from lowroll.errors import LowrollError

_OTHER_FILE_TYPES = (
    (b"\x1f\x8b", "is compressed with gzip. Unpack it first"),
    (b"\x28\xb5\x2f\xfd", "is compressed with zstd. Unpack it first"),
    (b"PK\x03\x04", "is a workbook or a zip archive. Save it as CSV, or unpack it"),
    (b"\xd0\xcf\x11\xe0", "is an Office document. Save it as CSV or text"),
    (b"{\\rtf", "is rich text. Save it as plain text"),
    (b"version https://git-lfs", "is a Git LFS pointer. Fetch the file with `git lfs pull`"),
)


def decode(data: bytes, path: Path) -> str:
    """Decode a file's bytes into text whose lines all end in LF."""
    import charset_normalizer  # Commands that read no file start without it.

    for magic, problem in _OTHER_FILE_TYPES:
        if data.startswith(magic):
            raise LowrollError(f"{path} {problem}.")
    # Only the Unicode encoding that the first bytes allow is offered, as nearly any bytes are valid
    # UTF-16. Samples of no length turn off the library's scoring, which takes code, mathematics and
    # emoji for signs of a wrong encoding. Nor may a prompt that mentions a charset choose one.
    encodings = [json.detect_encoding(data).removesuffix("-sig"), "cp1252"]
    match = charset_normalizer.from_bytes(
        data, cp_isolation=encodings, steps=1, chunk_size=0, preemptive_behaviour=False
    ).best()
    if match is None:
        raise LowrollError(f"{path} is not {encodings[0].upper()} text. Save the file as UTF-8.")
    # Ctrl-Z ends a DOS file.
    text = str(match).replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    if match.encoding == "cp1252":
        # No Western word has five accented letters in a row, as other scripts do when misread.
        _refuse_any("\0|[À-ÿ]{5}", text, path, f"this is not {encodings[0].upper()} text.")
        example = next(re.finditer(r"[^\0-\x7f].{0,20}", text))[0]
        message = f"{path} is not UTF-8; reading it as Windows-1252, as in {example!r}."
        warnings.warn(message, stacklevel=1)
    _refuse_any("\0", text, path, "a NUL byte is not text. Remove it.")
    # Files that were joined end to end have a byte-order mark at the start of each.
    return _strip_code_fence(re.sub("(?m)^\ufeff+", "", text))


def _refuse_any(pattern: str, text: str, path: Path, problem: str) -> None:
    """Refuse text in which a pattern is found, and name the line."""
    if found := re.search(pattern, text):
        line = text.count("\n", 0, found.start()) + 1
        raise LowrollError(f"{path}, line {line}: {problem} Save the file as UTF-8.")


def _strip_code_fence(text: str) -> str:
    """Remove a Markdown code fence around the whole text. Lines keep their numbers."""
    opening = re.match(r"\s*```\w* *(?=\n)", text)
    if opening is None:
        return text
    inside, fence, rest = text[opening.end() :].partition("\n```")
    return "\n" * opening[0].count("\n") + inside if fence and not rest.strip() else text
