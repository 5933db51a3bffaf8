"""Copies the output of child processes to this one's `sys.stdout` and `sys.stderr`.

A notebook shows what is written to those objects, and by the thread that runs the cell. So children cannot
just inherit the descriptors, and no other thread does the copying.
"""

import os
import selectors
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

CHUNK = 1 << 16
MOST_IN_A_PIPE = 1 << 20


@dataclass
class _Source:
    pipe: IO[bytes]
    stream: str
    held: bytes = b""  # the start of a line, so that two ranks' lines do not mix


class Relay:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def add(self, pipe: IO[bytes], stream: str) -> None:
        """Copy `pipe` to `stream`, which is "stdout" or "stderr"."""
        self._selector.register(pipe, selectors.EVENT_READ, _Source(pipe, stream))

    def copy(self, timeout: float) -> bool:
        """Copy the whole lines that arrive within `timeout` seconds. Returns whether anything did."""
        ready = self._selector.select(timeout)
        for key, _ in ready:
            source, data = key.data, os.read(key.fd, CHUNK)
            if not data:
                self._drop(source)
                continue
            data = source.held + data
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            if (end and data[end - 1] == ord("\r")) or len(data) - end > MOST_IN_A_PIPE:
                end = len(data)  # a progress bar starts its line with a return, and never ends it
            source.held = data[end:]
            _write(source.stream, data[:end])
        return bool(ready)

    def close(self) -> None:
        """Copy what is left. A grandchild may hold a pipe open, and even go on writing, so its end is not awaited."""
        for _ in range(MOST_IN_A_PIPE // CHUNK + 1):
            if not self.copy(0):
                break
        for key in list(self._selector.get_map().values()):
            self._drop(key.data)
        self._selector.close()

    def _drop(self, source: _Source) -> None:
        self._selector.unregister(source.pipe)
        source.pipe.close()
        _write(source.stream, source.held)


def _write(stream: str, data: bytes) -> None:
    if data and (file := getattr(sys, stream)):
        encoding = getattr(file, "encoding", None) or "utf-8"
        with suppress(OSError):  # a reader that has gone, such as `head`, must not end the training
            file.write(data.decode(errors="replace").encode(encoding, errors="replace").decode(encoding))
            file.flush()
