"""manifest.json, which says what a checkpoint is, and proves that it is whole."""

import errno
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from easydp.errors import RunError

FORMAT = 1
NAME = "manifest.json"


class CheckpointError(RunError):
    """A checkpoint cannot be written, or cannot be loaded."""


class Damaged(CheckpointError):
    """A checkpoint's files are not as they were written."""


@dataclass
class Manifest:
    step: int | None
    score: float | None
    world_size: int
    info: dict[str, Any] = field(default_factory=dict)  # plain JSON, for whoever must know it without loading
    files: dict[str, dict[str, Any]] = field(default_factory=dict)  # by name: "bytes" and "xxh128"

    def text(self) -> str:
        content = json.loads(json.dumps({"format": FORMAT, **asdict(self)}))
        return json.dumps({**content, "xxh128": _checksum_of(content)}, indent=1) + "\n"

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            with _reading(folder, NAME):
                content = json.loads((folder / NAME).read_bytes())
            # Before the format, or one flipped digit would pass for a later release's work.
            intact = content.pop("xxh128") == _checksum_of(content)
        except CheckpointError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            intact = False
        if not intact:
            raise Damaged(f"{folder} is damaged: {NAME} does not match its checksum")
        if (version := content.pop("format", None)) != FORMAT:
            raise CheckpointError(f"{folder} has format {version}, and this easydp reads {FORMAT}: upgrade easydp.")
        manifest = cls(**content)
        if outside := [name for name in manifest.files if Path(name).name != name]:
            raise Damaged(f"{folder} is damaged: {NAME} lists {outside[0]}, which is not one of its files")
        return manifest

    def verify(self, folder: Path, names: Iterable[str]) -> None:
        for name in names:
            written = self.files[name]
            with _reading(folder, name):
                size = (folder / name).stat().st_size
                if size != written["bytes"]:
                    raise Damaged(f"{folder} is damaged: {name} has {size:,} of its {written['bytes']:,} bytes")
                if checksum(folder / name) != written["xxh128"]:
                    raise Damaged(f"{folder} is damaged: {name} does not match its checksum")


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def _checksum_of(content: dict[str, Any]) -> str:
    return xxh3_128(json.dumps(content, sort_keys=True).encode()).hexdigest()


@contextmanager
def _reading(folder: Path, name: str) -> Iterator[None]:
    """A file that may not be read is no damage: going back to an older checkpoint would lose sound work."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EISDIR, errno.ENOTDIR):
            raise Damaged(f"{folder} is damaged: {name} is missing") from None
        if error.errno == errno.EIO:
            raise Damaged(f"{folder} is damaged: the disk cannot read {name}") from None
        raise CheckpointError(f"{folder / name} cannot be read: {error.strerror}.") from None
