"""All that a block's forward pass depends on, noted before it runs so that it can run again in the same way."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from easydp import _torch
from easydp._torch import checkpoint as internals
from easydp._torch.checkpoint import BUFFERS, CHILDREN, COMPILED, FORWARD_HOOKS, PARAMETERS
from easydp.nested import map_tensors

SMALL_BUFFER = 2**16
"""A buffer of up to so many elements is copied before each pass, and a larger one only if passes change it."""

_SLOT = torch.empty(0, device="meta")
_ATOMS = frozenset({type(None), bool, int, float, str})


class Arguments:
    """A call's arguments with the tensors taken out. Its lists and dicts are copies, which nothing else can change."""

    def __init__(self, arguments: Any) -> None:
        places: dict[int, int] = {}
        self.tensors: list[Tensor] = []  # each once, since attention layers ask whether `query is key`
        self._order: list[int] = []

        def take(tensor: Tensor) -> Tensor:
            if id(tensor) not in places:
                places[id(tensor)] = len(self.tensors)
                self.tensors.append(tensor)
            self._order.append(places[id(tensor)])
            return _SLOT

        self._form = _rebuilt(take, arguments)

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        order = iter(self._order)
        return _rebuilt(lambda _: tensors[next(order)], self._form)


def _rebuilt(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is tuple or kind is list:
        return kind([_rebuilt(function, item) for item in value])
    if kind is dict:
        return {key: _rebuilt(function, item) for key, item in value.items()}
    if any(each.__module__ == "transformers.cache_utils" for each in kind.__mro__):
        # A cache that the caller filled, as prefix tuning does, is read by the block and must grow only once.
        twin = copy.copy(value)
        vars(twin).update(_rebuilt(function, vars(value)))
        return twin
    return map_tensors(function, value)


class RandomState:
    """Of the default generators. A device's is a seed and an offset that the host holds, so nothing waits."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._host = torch.get_rng_state()
        self._devices = {device: torch.get_device_module(device).get_rng_state(device) for device in devices}

    def as_bytes(self) -> list[bytes]:
        return [internals.bytes_of(state) for state in (self._host, *self._devices.values())]

    def restore(self) -> None:
        torch.set_rng_state(self._host)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)


class Settings:
    """The random state, autocast, and what else is set around a forward pass and gone by backward."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.devices = {tensor.device for tensor in tensors if not tensor.is_cpu and not tensor.is_meta}
        self._random = RandomState(self.devices)
        kinds = filter(torch.amp.is_autocast_available, {"cpu", *(device.type for device in self.devices)})
        self._autocast = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]
        self._attention = internals.attention_backends()
        self._default_device = torch.get_default_device()

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(RandomState(self.devices).restore)
            self._random.restore()
            for kind, dtype, enabled in self._autocast:
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            if self._attention != internals.attention_backends():
                stack.enter_context(sdpa_kernel(self._attention))
            if self._default_device != torch.get_default_device():
                stack.enter_context(self._default_device)
            yield


class ModuleStates:
    """Each module's attributes before the first pass. The second runs on copies of them, and so leaves no trace.

    That covers the training flag, counters, lazily made tables, weights that `functional_call` lent, and buffers.
    """

    def __init__(self, roots: Iterable[nn.Module], changing: set[str] | None) -> None:
        """`changing` names the large buffers that a pass changes, and is None while that is unknown."""
        self.weights: list[Tensor] = []
        self._states: dict[nn.Module, dict[str, Any]] = {}
        self._copies: dict[int, Tensor] = {}  # of buffers, by the original's id
        self._large: list[tuple[str, Tensor, int]] = []
        self._compiled: set[nn.Module] = set()
        waiting: list[nn.Module | None] = list(roots)
        while waiting:
            if (module := waiting.pop()) is None or module in self._states:
                continue
            state = self._states[module] = vars(module).copy()
            waiting += state[CHILDREN].values()
            if state.get(COMPILED):
                self._compiled.update(module.modules())
            if Tensor in map(type, state.values()):
                # A statistic left by the last pass would keep that pass's graph, and it the one before.
                graphs = {name: each for name, each in state.items() if type(each) is Tensor and each.grad_fn}
                state.update((name, each.detach().requires_grad_()) for name, each in graphs.items())
            if weights := [p for p in state[PARAMETERS].values() if p is not None]:
                self.weights += weights
                if all(type(p) is nn.Parameter or type(p) is Tensor for p in weights):  # FSDP2 swaps its own
                    state[PARAMETERS] = state[PARAMETERS].copy()
            if state[BUFFERS]:
                self._note_buffers(module, state, changing)

    def _note_buffers(self, module: nn.Module, state: dict[str, Any], changing: set[str] | None) -> None:
        buffers = state[BUFFERS] = state[BUFFERS].copy()
        for name, buffer in buffers.items():
            if buffer is None or buffer.requires_grad or buffer.is_inference() or id(buffer) in self._copies:
                continue
            if changing is not None and _only_writes_buffers(module):
                self._copies[id(buffer)] = buffer
                continue
            label, small = f"{type(module).__name__}.{name}", buffer.numel() <= SMALL_BUFFER
            if small or changing is None or label in changing:
                self._copies[id(buffer)] = buffer.clone()
            if not small:
                self._large.append((label, buffer, _torch.version(buffer)))

    @contextmanager
    def first_pass(self, called: Iterable[nn.Module], changing: set[str], saved: list[Any]) -> Iterator[None]:
        """Learn which hooks only observe, and which large buffers change. The hooks of `called` have run already."""
        with ExitStack() as stack:
            for module, state in self._states.items():
                for table in FORWARD_HOOKS:
                    if not state[table]:
                        state[table] = OrderedDict()
                    elif module not in called and module not in self._compiled:
                        stack.enter_context(self._observing(state, table, saved))
            yield
        for label, buffer, version in self._large:
            if _torch.version(buffer) != version:
                changing.add(label)
            elif label not in changing:
                self._copies.pop(id(buffer), None)

    def lost_buffer(self) -> str | None:
        """A large buffer whose value before the first pass is gone."""
        lost = (name for name, b, version in self._large if _torch.version(b) != version and id(b) not in self._copies)
        return next(lost, None)

    @contextmanager
    def restored(self) -> Iterator[None]:
        scratch = {key: buffer.clone() for key, buffer in self._copies.items()}
        present = {module: vars(module) for module in self._states}
        try:
            for module, noted in self._states.items():
                state = noted.copy()
                state[BUFFERS] = {name: scratch.get(id(buffer), buffer) for name, buffer in noted[BUFFERS].items()}
                object.__setattr__(module, "__dict__", state)
            yield
        finally:
            for module, state in present.items():
                object.__setattr__(module, "__dict__", state)

    @contextmanager
    def _observing(self, state: dict[str, Any], table: str, saved: list[Any]) -> Iterator[None]:
        live = state[table]
        state[f"{table}_with_kwargs"] = state[f"{table}_with_kwargs"].copy()  # a hook may be removed before backward
        observed = {key: _Observed(hook, saved) for key, hook in live.items()}
        live.update(observed)
        try:
            yield
        finally:
            live.update({key: each.hook for key, each in observed.items() if key in live})
            state[table] = {key: each.hook for key, each in observed.items() if each.takes_part}


class _Observed:
    """A hook during the first pass. One that is found to have no part in the computation is left out of the second."""

    def __init__(self, hook: Callable[..., Any], saved: list[Any]) -> None:
        self.hook, self.takes_part, self._saved = hook, False, saved

    def __call__(self, module: nn.Module, *values: Any) -> Any:
        before = self._traces(module, values)
        result = self.hook(module, *values)
        self.takes_part |= result is not None or before != self._traces(module, values)
        return result

    def _traces(self, module: nn.Module, values: tuple) -> object:
        tensors = [tensor for tensor in Arguments(values).tensors if not tensor.is_inference()]
        entries = [list(map(id, each.values())) for each in (*values, vars(module)[PARAMETERS]) if type(each) is dict]
        random = RandomState({tensor.device for tensor in tensors if not tensor.is_cpu and not tensor.is_meta})
        attributes = {name: id(value) for name, value in vars(module).items() if isinstance(value, Tensor)}
        return len(self._saved), internals.versions(tensors), entries, attributes, random.as_bytes()


def _only_writes_buffers(module: nn.Module) -> bool:
    """A norm in training does not read its running statistics, so the second pass can start from any."""
    is_norm = isinstance(module, internals.RunningNorm) and type(module).forward.__module__.startswith("torch.")
    return is_norm and module.training
