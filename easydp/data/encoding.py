"""Bytes to text, for files as editors save them. Whatever is in doubt is refused, with its line."""

import codecs
import re
from pathlib import Path

from easydp.errors import UsageError

HEAD_BYTES = 8192  # enough to tell text from anything else

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = [
    (codecs.BOM_UTF32_LE, "UTF-32-LE"),
    (codecs.BOM_UTF32_BE, "UTF-32-BE"),
    (codecs.BOM_UTF16_LE, "UTF-16-LE"),
    (codecs.BOM_UTF16_BE, "UTF-16-BE"),
    (codecs.BOM_UTF8, "UTF-8"),
]
_SIGNATURES = {
    b"PK\x03\x04": "a zip archive or an office document",
    b"%PDF-": "a PDF document",
    b"{\\rtf": "a rich-text document",
    b"BZh91AY": "a bzip2 archive",
    b"\xfd7zXZ": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"version https://git-lfs": "a Git LFS pointer",
}
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19]")

# Nearly any bytes decode as Windows-1252. These patterns are what other encodings and damaged UTF-8
# turn into, and Western European prose does not have them.
_NOT_WESTERN = re.compile(
    r"[À-ÿ]{4}|[^\x00-\x7f\xa0…—–•·]{6}"  # noqa: RUF001 (another script)
    r"|[a-z][À-ÞŠŒŽŸ]"  # a capital inside a word
    r"|[A-Za-z][¡-¬¯±³¶¸¹¼-¿†‡ˆ‰˜][a-z]"  # noqa: RUF001 (a symbol inside a word)
    r"|â€|[ÿ\ufffd]"
)


def split_lines(text: str) -> list[str]:
    """Split at LF, CRLF and CR only: `str.splitlines` also splits at form feeds and Unicode separators."""
    return re.split(r"\r*\n|\r", text) if "\r" in text else text.split("\n")


def sniff(head: bytes, path: Path) -> str | None:
    """The encoding that a file's first bytes show, if they show one. Refuses what is not text."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature):
            raise UsageError(f"{path} is {kind}, not plain text. Give a text file with one row per line.")
    # Without a mark, UTF-16 shows in the zero that accompanies each Latin letter.
    for zeros, letters, encoding in ((1, 0, "UTF-16-LE"), (0, 1, "UTF-16-BE")):
        if head[zeros::2].count(0) > len(head) / 4 and head[letters::2].count(0) <= len(head) / 200:
            return encoding
    if len(_CONTROL.findall(head)) > max(len(head) / 50, 1):
        raise UsageError(f"{path} is a binary file, not text. Give a text file with one row per line.")
    return None


def decode(data: bytes, path: Path) -> tuple[str, str]:
    """The text of a file, and the name of its encoding."""
    declared = sniff(data[:HEAD_BYTES], path)
    encoding = declared or "UTF-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        western = None if declared else _as_windows_1252(data)
        if western is None:
            line = len(split_lines(data[: error.start].decode(encoding)))
            raise UsageError(
                f"{path}, line {line}: byte 0x{data[error.start]:02X} is not valid {encoding}. The file is "
                "damaged or in another encoding: repair that line, or convert the file to UTF-8."
            ) from None
        text, encoding = western, "Windows-1252"
    if (position := text.find("\0")) >= 0:
        raise UsageError(
            f"{path}, line {len(split_lines(text[:position]))}: found a zero byte, so the file is binary or "
            "damaged. Repair that line, or convert the file to UTF-8 text."
        )
    return text, encoding.removesuffix("-LE").removesuffix("-BE")


def _as_windows_1252(data: bytes) -> str | None:
    if not data.decode("utf-8", errors="ignore").isascii():
        return None  # part of it is UTF-8, which this reading would garble
    text = data.decode("cp1252", errors="replace")
    return None if _NOT_WESTERN.search(text) else text
