"""One rank of `easydp.spawn`: it loads the call, joins the group, runs it and reports how that ended."""

import faulthandler
import io
import json
import mmap
import os
import signal
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

from easydp.cluster import shipping
from easydp.cluster.failures import Ending, kind_of
from easydp.errors import UsageError
from easydp.parallel import ranks

loading = False
"""Whether this process is a rank that is still importing the modules its function needs."""


def main(call_fd: int, value_fd: int, ending_fd: int) -> int:
    """Write the result or the error to `value_fd`, then an `Ending`, or null for a result, to `ending_fd`."""
    faulthandler.enable()
    _ship_main_to_new_processes()
    code: shipping.Code = ()
    ending = None
    with os.fdopen(value_fd, "wb") as value, os.fdopen(ending_fd, "w") as report:
        try:
            with _loading(), mmap.mmap(call_fd, 0, access=mmap.ACCESS_READ) as call:  # each rank needs its own offset
                (function, args, gpus), code = shipping.receive(call)
            os.close(call_fd)
            # A rank that returned at once would close its connections while another was still making them.
            ranks.join(gpus).exchange(None)
            with _interruptible():
                result = function(*args)
            with sending_result():
                shipping.reply(result, value, code)
        except BaseException as error:
            # Not the first frame, which is this one.
            frames = error.__traceback__ and error.__traceback__.tb_next
            text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
            ending = Ending(kind_of(error), time.time(), int(os.environ["RANK"]), f"failed:\n{text}")
            value.seek(0)
            value.truncate()
            value.write(_pickled_error(error, code))
            value.flush()
        json.dump(ending and asdict(ending), report)
    if ending is None:  # after an error the others may be inside a collective, where this can wait for ever
        ranks.leave()
    return int(ending is not None)


@contextmanager
def sending_result() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise UsageError(
            f"The function's result cannot be sent to the caller: {error}. "
            "Return plain values and tensors, such as model.state_dict()."
        ) from None


@contextmanager
def _loading() -> Iterator[None]:
    global loading
    loading = True
    try:
        yield
    finally:
        loading = False


@contextmanager
def _interruptible() -> Iterator[None]:
    """The user's `finally` blocks run when the rank is stopped. Before and after them it just dies, quietly."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _pickled_error(error: BaseException, code: shipping.Code) -> bytes:
    """As much of `error` as survives pickling; nothing if it must not, or cannot, be raised in the caller."""
    if isinstance(error, SystemExit | KeyboardInterrupt):
        return b""
    with suppress(Exception):
        attributes = {name: value for name, value in vars(error).items() if _survives(value, code)}
        for form in (error, _Rebuilt(type(error), error.args, attributes), _Rebuilt(type(error), (str(error),), {})):
            with suppress(Exception):
                data = shipping.reply_bytes(form, code)
                copy = shipping.read_reply(io.BytesIO(data), code)
                if type(copy) is type(error) and (str(copy) == str(error) or copy.args == (str(error),)):
                    return data
    return b""


def _survives(value: object, code: shipping.Code) -> bool:
    with suppress(Exception):
        shipping.read_reply(io.BytesIO(shipping.reply_bytes(value, code)), code)
        return True
    return False


class _Rebuilt:
    """Unpickles as an error without calling its `__init__`, whose arguments often differ from its `args`."""

    def __init__(self, kind: type[BaseException], args: tuple, attributes: dict[str, Any]) -> None:
        self.parts = kind, args, attributes

    def __reduce__(self) -> tuple:
        return _rebuild, self.parts


def _rebuild(kind: type[BaseException], args: tuple, attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind, *args)
    error.args = args
    vars(error).update(attributes)
    return error


def _ship_main_to_new_processes() -> None:
    """A DataLoader's worker that is not forked would look for the user's classes in a script that it never runs."""

    def reducer_override(pickler: ForkingPickler, obj: object) -> Any:
        if get_spawning_popen() is None or not shipping.in_main(obj):
            return NotImplemented
        shipping.send(obj, file := io.BytesIO())
        return _received, (file.getvalue(),)

    ForkingPickler.reducer_override = reducer_override  # type: ignore[method-assign, assignment]


def _received(data: bytes) -> Any:
    return shipping.receive(io.BytesIO(data))[0]
