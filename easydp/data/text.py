"""Plain text, one row per line."""

import gzip
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from easydp.data.encoding import HEAD_BYTES, decode, sniff, split_lines
from easydp.data.sources import find_files
from easydp.errors import UsageError

_TABLES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".xlsx"}
_GZIP_SIGNATURE = b"\x1f\x8b"


@dataclass
class TextRows:
    """The rows of a source, and what the summary should say about reading them."""

    rows: list[str] = field(default_factory=list)
    blank: int = 0  # lines skipped
    files: int = 0
    encodings: set[str] = field(default_factory=set)  # those other than UTF-8

    def notes(self) -> list[str]:
        notes = [f"{self.files:,} files"] if self.files > 1 else []
        if self.blank:
            notes.append(f"{self.blank:,} blank line{'s' * (self.blank > 1)} skipped")
        if self.encodings:
            notes.append(f"{'some ' * (self.files > 1)}read as {' or '.join(sorted(self.encodings))}")
        return notes


def read_lines(source: str) -> TextRows:
    """The stripped, non-blank lines of a file, a folder or a glob. Files may be gzipped."""
    result = TextRows()
    try:
        files = find_files(source)
        for path in files:
            _refuse_table(path)
        for path in files:
            _append(path, result)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or source}: {error.strerror}.") from None
    return result


def _refuse_table(path: Path) -> None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _TABLES:
        raise UsageError(
            f"{path} is a table ({suffix}), and only plain text is read. "
            "Write its text column to a .txt file, one row per line."
        )


def _append(path: Path, result: TextRows) -> None:
    text, encoding = decode(_read_bytes(path), path)
    lines = split_lines(text.removesuffix("\x1a"))  # DOS tools end a file with Ctrl-Z
    if not lines[-1]:
        lines.pop()
    # Files joined with `cat` have a byte-order mark at the start of each part.
    rows = [row for line in lines if (row := line.lstrip("\ufeff").strip())]
    if not rows:
        raise UsageError(f"{path} is empty or has only blank lines. Give a file with one row per line.")
    result.rows += rows
    result.blank += len(lines) - len(rows)
    result.files += 1
    result.encodings |= {encoding} - {"UTF-8"}


def _read_bytes(path: Path) -> bytes:
    with path.open("rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_SIGNATURE) else raw
        try:
            head = stream.read(HEAD_BYTES)
            sniff(head, path)  # refuses a large binary file before it is read
            return head + stream.read()
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise UsageError(f"{path} is a damaged or incomplete gzip file. Copy it again.") from None
