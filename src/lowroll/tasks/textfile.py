"""A text file's characters, however it was saved."""

import codecs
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


def _declared_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark still shows: the high bytes of its spaces and Latin letters are zero.
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if abs(even - odd) * 16 > min(len(data), 4096):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _is_western(data: bytes) -> bool:
    """Whether bytes look like Windows-1252: mostly ASCII, and with no UTF-8 mixed in."""
    ascii_only = data.decode("ascii", "ignore")
    return len(ascii_only) > 0.8 * len(data) and data.decode("utf-8", "ignore") == ascii_only


def decode(data: bytes, path: Path) -> str:
    """The text, with every line ending in \\n."""
    encoding = _declared_encoding(data)
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        text = data.decode("cp1252", "replace")
        if encoding or "\ufffd" in text or not _is_western(data):
            line = data.count(b"\n", 0, error.start) + 1
            raise LowrollError(
                f"{path}, line {line}: this is not {(encoding or 'utf-8').upper()} text. "
                "Save the file as UTF-8."
            ) from error
        if "\0" not in text:
            warnings.warn(f"{path} is not UTF-8; reading it as Windows-1252.", stacklevel=1)
    if "\0" in text:
        raise LowrollError(f"{path} is not a text file. Use text, JSON, CSV, TSV or Parquet.")
    # Files that were joined end to end have a mark at the start of each. Ctrl-Z ends a DOS file.
    text = "\n" + text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    return text.replace("\n\ufeff", "\n")[1:]
