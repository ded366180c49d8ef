"""Decoding a text file, however it was saved."""

import re
import warnings
from pathlib import Path

from lowroll.errors import LowrollError

# The library takes utf_16 and utf_32 only with a byte-order mark. utf_16_le and utf_16_be are left
# out, as nearly any bytes of even length are valid in them: "Hi!\n" would be read as Chinese.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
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
    # Samples of no length turn off the library's scoring, which takes code, mathematics and emoji
    # for the signs of a wrong encoding. Nor may a prompt that mentions a charset choose one.
    match = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise LowrollError(
            f"{path} is not text in UTF-8, in Windows-1252, or in UTF-16 or UTF-32 with a "
            "byte-order mark. Save the file as UTF-8."
        )
    # Ctrl-Z ends a DOS file.
    text = str(match).replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise LowrollError(
            f"{path}, line {line}: a NUL byte is not text. Remove it, or save the file as UTF-8. "
            "UTF-16 is read only if it is whole and has a byte-order mark."
        )
    if match.encoding == "cp1252" and (example := re.search(r"[^\0-\x7f].{0,20}", text)):
        warnings.warn(
            f"{path} is not UTF-8; reading it as Windows-1252. If {example[0]!r} is not what it "
            "says, save it as UTF-8.",
            stacklevel=1,
        )
    # Files that were joined end to end have a byte-order mark at the start of each.
    return _strip_code_fence(re.sub("(?m)^\ufeff+", "", text))


def _strip_code_fence(text: str) -> str:
    """Remove a Markdown code fence around the whole text. Lines keep their numbers."""
    opening = re.match(r"\s*```\w* *(?=\n)", text)
    if opening is None:
        return text
    inside, fence, rest = text[opening.end() :].partition("\n```")
    return "\n" * opening[0].count("\n") + inside if fence and not rest.strip() else text
