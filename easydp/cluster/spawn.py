"""Runs a function on several ranks, from a script or a notebook."""

import io
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from tempfile import TemporaryFile
from typing import Any, TypeVar

import torch.distributed as dist

from easydp.cluster import processes, shipping, spawned
from easydp.cluster.devices import CPU_RANKS
from easydp.cluster.failures import Kind, RankFailed
from easydp.errors import UsageError
from easydp.parallel.gpus import Gpus, inventory, resolve, visible_count
from easydp.parallel.ranks import join
from easydp.wording import count

T = TypeVar("T")


def spawn(fn: Callable[..., T], /, *args: Any, gpus: Gpus | None = None, nproc: int | None = None) -> list[T]:
    """Call `fn(*args)` on each rank, with the process group joined, and return the results by rank.

    There is a rank for each of `gpus`, which holds indices or UUIDs and defaults to every visible GPU. With
    `gpus=[]`, or no GPU, there are 2 on the CPU. `nproc` sets another number. For keyword arguments, use
    `functools.partial`.

    Ranks are new processes. They get copies of `fn`, of the variables it uses and of `args`, and tensors
    arrive on the CPU in both directions. If a rank fails, the others are stopped and its error is raised here,
    with a note that gives the rank and its traceback.

    In a process that is already a rank, as under torchrun, nothing is started: `fn` runs here, and every rank
    gets all the results.
    """
    if not callable(fn):
        raise UsageError(f"spawn got {type(fn).__name__} for a function: write spawn(f, x), not spawn(f(x)).")
    if nproc is not None and (not isinstance(nproc, int) or isinstance(nproc, bool) or nproc < 1):
        raise UsageError(f"nproc={nproc!r} is not a number of ranks: pass 1 or more, or leave it unset.")
    if spawned.loading:
        raise UsageError(
            "easydp.spawn was called while a rank was importing the module that holds its function. "
            'Move the call out of that module\'s top level, or under `if __name__ == "__main__":`.'
        )
    if _is_rank(nproc):
        return _run_here(fn, args, gpus, nproc)
    indices, nproc = _layout(gpus, nproc)
    with TemporaryFile() as call:
        try:
            code = shipping.send((fn, args, indices), call)
        except OSError:
            raise
        except Exception as error:
            raise UsageError(
                f"{getattr(fn, '__name__', 'The function')} cannot be sent to the ranks: {error}. It travels with its "
                "arguments and the outer variables it uses. Make open files, locks and the like inside the function."
            ) from error
        with processes.run(call, nproc) as ranks:
            if any(rank.failure for rank in ranks):
                raise _root_cause(ranks, code)
            return [shipping.read_reply(rank.value, code) for rank in ranks]


def _is_rank(nproc: int | None) -> bool:
    # Schedulers set WORLD_SIZE=1, and libraries leave groups of one behind, in processes that are free to start ranks.
    if dist.is_torchelastic_launched():
        return True
    if dist.is_initialized():
        return dist.get_world_size() > 1 or nproc in (None, 1)
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def _layout(gpus: Gpus | None, nproc: int | None) -> tuple[list[int], int]:
    """The ranks' GPUs, none for the CPU, and the number of ranks."""
    indices = list(range(visible_count())) if gpus is None else resolve(gpus)
    if not indices:
        return [], nproc or CPU_RANKS
    nproc = nproc or len(indices)
    if nproc > len(indices):
        raise UsageError(
            f"nproc={nproc} is above the {count(len(indices), 'GPU')} {'visible' if gpus is None else 'in gpus'}, and "
            f"each rank needs its own: lower nproc, or pass gpus=[] to run on the CPU. {inventory()}"
        )
    if gpus is not None and nproc < len(indices):
        warnings.warn(f"With nproc={nproc}, only {indices[:nproc]} of gpus={indices} will be used.", stacklevel=3)
    return indices[:nproc], nproc


def _run_here(fn: Callable[..., T], args: tuple, gpus: Gpus | None, nproc: int | None) -> list[T]:
    ranks = join(gpus)
    if nproc not in (None, ranks.world_size, int(os.environ.get("LOCAL_WORLD_SIZE", "0"))):
        warnings.warn(
            f"{count(nproc or 0, 'rank')} were asked for, but this process is one of {ranks.world_size} that are "
            "running already, so those are used.",
            stacklevel=3,
        )
    result = fn(*args)
    with spawned.sending_result():
        data = shipping.reply_bytes(result)
    return [shipping.read_reply(io.BytesIO(theirs)) for theirs in ranks.exchange(data)]


def _root_cause(ranks: list[processes.RankProcess], code: shipping.Code) -> BaseException:
    first = min(rank.failure for rank in ranks if rank.failure)
    account = f"Rank {first.rank} {first.text}"
    if first.kind == Kind.LOST_PEER and (gone := [rank.rank for rank in ranks if rank.returned]):
        account += f"\nRank {gone[0]} had returned already. Every rank must make the same collective calls."
    if first.kind != Kind.DIED:
        with suppress(Exception):  # the rank could not pickle its error, or its class cannot be imported here
            error = shipping.read_reply(ranks[first.rank].value, code)
            error.add_note(account)
            return error
    return RankFailed(account)
