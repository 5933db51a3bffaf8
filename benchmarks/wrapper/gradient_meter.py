"""The peak of live gradient memory, measured by following real storages.

    with GradientMeter(model) as meter:
        model(batch).loss.backward()
        optimizer.step()
    meter.peaks.total

Every storage's life is recorded, and what it held is decided later. A gradient therefore counts from the
operation that allocated it, not from its arrival in `.grad`, and a buffer that is kept between steps counts
throughout. Not seen: a backend's own temporaries, and FSDP2's gradients, which belong to other parameters.
"""

import weakref
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import accumulate, count
from typing import Any, Self

from torch import Tensor, UntypedStorage, nn
from torch._ops import OpOverload
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.wrapper.dispatch import Watcher, is_collective, tensors, written


@dataclass(frozen=True)
class Peaks:
    """In bytes. Each has its own moment, so the first two need not add up to the last."""

    gradients: int  # parameters' gradients, and whatever is computed or copied from them
    received: int  # buffers that collectives fill
    total: int


class _Kind(Enum):
    GRADIENT = auto()
    RECEIVED = auto()
    TRAINED = auto()  # weights and optimizer state: gradients flow into them, but they are none


@dataclass
class _Life:
    storage: weakref.ref[UntypedStorage] | None = None
    kind: _Kind | None = None
    nbytes: int = 0
    changes: list[tuple[int, int]] = field(default_factory=list)  # when, and by how many bytes

    def resize(self, when: int, nbytes: int) -> None:
        if nbytes != self.nbytes:
            self.changes.append((when, nbytes - self.nbytes))
            self.nbytes = nbytes


class GradientMeter(Watcher):
    """Enter it after wrapping the model and preparing the optimizer. It may span several steps."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self._clock = count(1)
        self._lives: list[_Life] = []
        self._alive: dict[int, _Life] = {}  # by the storage's id
        self._hooks = ExitStack()

    def __enter__(self) -> Self:
        self._mark(list(self._model.parameters()), _Kind.TRAINED)
        for p in self._model.parameters():
            self._mark(p.grad, _Kind.GRADIENT)
            if p.requires_grad:
                self._hooks.enter_context(p.register_hook(lambda grad: self._mark(grad, _Kind.GRADIENT)))
        self._hooks.enter_context(register_optimizer_step_post_hook(self._after_update))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._hooks.close()
        self._mark(list(self._model.parameters()), _Kind.TRAINED)  # they may have been moved into new memory

    @property
    def peaks(self) -> Peaks:
        def peak(*kinds: _Kind) -> int:
            changes = sorted(change for life in self._lives if life.kind in kinds for change in life.changes)
            return max(accumulate(nbytes for _, nbytes in changes), default=0)

        return Peaks(peak(_Kind.GRADIENT), peak(_Kind.RECEIVED), peak(_Kind.GRADIENT, _Kind.RECEIVED))

    def saw(self, op: OpOverload, arguments: dict[str, Any], result: Any) -> None:
        now = next(self._clock)
        kinds = {self._life(tensor).kind for tensor in tensors(arguments)}
        outputs = [self._life(tensor, born=now) for tensor in tensors(result)]
        if is_collective(op):
            self._mark([t for t in tensors([arguments, result]) if t.is_floating_point()], _Kind.RECEIVED)
        elif kinds & {_Kind.GRADIENT, _Kind.RECEIVED} and _carries_values(op):
            for life in [*outputs, *map(self._life, written(op, arguments))]:
                life.kind = life.kind or _Kind.GRADIENT
        # A storage can be emptied and refilled without any operation.
        for life in self._alive.copy().values():
            if life.kind in (_Kind.GRADIENT, _Kind.RECEIVED) and (storage := life.storage()) is not None:
                life.resize(now, storage.nbytes())

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        self._mark([optimizer.state, optimizer.param_groups], _Kind.TRAINED)

    def _mark(self, value: Any, kind: _Kind) -> None:
        for life in map(self._life, tensors(value)):
            if life.kind is None or kind is _Kind.TRAINED:
                life.kind = kind

    def _life(self, tensor: Tensor, born: int = 0) -> _Life:
        """A storage that no operation was seen to make is taken to have been there from the start."""
        storage = tensor.untyped_storage()
        key = id(storage)
        if key not in self._alive:
            life = self._alive[key] = _Life()
            life.storage = weakref.ref(storage, lambda _: self._alive.pop(key).resize(next(self._clock), 0))
            life.resize(born, 0 if tensor.is_meta else storage.nbytes())
            self._lives.append(life)
        return self._alive[key]


def _carries_values(op: OpOverload) -> bool:
    """`empty_like` and its kind take only a shape, and a fused optimizer writes only weights and state."""
    return not op._opname.endswith("_like") and not op._opname.startswith(("new_", "_fused_"))
