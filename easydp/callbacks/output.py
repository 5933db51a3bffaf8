"""Standard output, shared by the callbacks that print, made unable to stop a run."""

import os
import sys
import textwrap
from contextlib import suppress
from typing import IO, cast

from rich.console import Console
from rich.text import Text


class Output:
    """Prints whole lines, above the progress bar if there is one. Any thread may call it."""

    def __init__(self, stream: IO[str] | None = None) -> None:
        safe = _SafeStream(stream or sys.stdout)
        # Lines are left for the terminal to wrap, so that a path or a command can be copied in one piece.
        self.console = Console(file=cast(IO[str], safe), force_terminal=safe.isatty(), soft_wrap=True)

    @property
    def is_terminal(self) -> bool:
        return self.console.is_terminal and not self.console.is_dumb_terminal

    def line(self, label: str, text: str, style: str = "bold") -> None:
        """`text` beside `label`. Neither is read as markup."""
        self.console.print(Text.assemble((f"{label:<10} ", style), text))

    def paragraph(self, label: str, text: str) -> None:
        """As `line`, but on a terminal it is wrapped between words, clear of the labels."""
        width = max(self.console.width - 11, 20)
        lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False) if self.is_terminal else []
        self.line(label, f"\n{'':11}".join(lines) or text)


class _SafeStream:
    """Escapes what the stream cannot encode, and falls silent once its reader is gone (`| head`)."""

    def __init__(self, stream: IO[str] | None) -> None:
        self._stream = stream
        self.encoding: str = getattr(stream, "encoding", None) or "utf-8"

    def write(self, text: str) -> int:
        if (stream := self._stream) is None:
            return 0
        try:
            stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
            stream.flush()
        except (OSError, ValueError):
            self._stream = None
            # Python flushes standard output again at exit, and a failure there changes the exit status.
            with suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), stream.fileno())
        return len(text)

    def flush(self) -> None:
        """Every write is flushed."""

    def isatty(self) -> bool:
        return self._stream is not None and not self._stream.closed and self._stream.isatty()
