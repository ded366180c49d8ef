"""A text file's characters, however it was saved."""

import codecs
import re
import warnings
from pathlib import Path

from lowroll.errors import LowrollError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_CONTAINERS = (
    (b"\x1f\x8b", "is compressed with gzip. Unpack it first"),
    (b"\x28\xb5\x2f\xfd", "is compressed with zstd. Unpack it first"),
    (b"PK\x03\x04", "is a workbook or a zip archive. Save it as CSV, or unpack it"),
    (b"\xd0\xcf\x11\xe0", "is an Office document. Save it as CSV or text"),
    (b"{\\rtf", "is rich text. Save it as plain text"),
    (b"version https://git-lfs", "is a Git LFS pointer. Fetch the file with `git lfs pull`"),
)


def _declared_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark still shows: the high bytes of its spaces and Latin letters are zero.
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if abs(even - odd) * 16 > min(max(len(data), 16), 4096):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _is_western(data: bytes) -> bool:
    """Whether bytes look like Windows-1252: mostly ASCII, and with no UTF-8 mixed in."""
    ascii_only = data.decode("ascii", "ignore")
    return len(ascii_only) > 0.8 * len(data) and data.decode("utf-8", "ignore") == ascii_only


def _characters(data: bytes, path: Path) -> str:
    declared = _declared_encoding(data)
    encoding = declared or "utf-8"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        text = data.decode("cp1252", "replace")
        if declared or "\ufffd" in text or "\0" in text or not _is_western(data):
            line = data[: error.start].decode(encoding, "replace").count("\n") + 1
            raise LowrollError(
                f"{path}, line {line}: this is not {encoding.upper()} text. Save the file as UTF-8."
            ) from error
    warnings.warn(f"{path} is not UTF-8; reading it as Windows-1252.", stacklevel=1)
    return text


def _unfenced(text: str) -> str:
    """A file pasted from Markdown, without the code fence around it. Lines keep their numbers."""
    opening = re.match(r"\s*```\w* *(?=\n)", text)
    if opening is None:
        return text
    inside, fence, rest = text[opening.end() :].partition("\n```")
    return "\n" * opening[0].count("\n") + inside if fence and not rest.strip() else text


def decode(data: bytes, path: Path) -> str:
    """The text, with every line ending in \\n."""
    for start, problem in _CONTAINERS:
        if data.startswith(start):
            raise LowrollError(f"{path} {problem}.")
    # Ctrl-Z ends a DOS file.
    text = _characters(data, path).replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise LowrollError(
            f"{path}, line {line}: a NUL byte is not text. Remove it, or save the file as UTF-8."
        )
    # Files that were joined end to end have a mark at the start of each.
    return _unfenced(re.sub("(?m)^\ufeff+", "", text))
