"""The memory benchmark's measurements, arithmetic and tables. Nothing here launches a rank or asserts a speed."""

import threading
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.memory.allocator import allocator_peak


def block(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8)


def test_the_peak_is_of_what_is_alive_at_once() -> None:
    with allocator_peak() as peak:
        kept = block(1000)
        block(5000)
        block(3000)
    assert (peak.bytes, peak.held) == (6000, kept.nbytes)


def test_freeing_an_older_tensor_does_not_hide_a_new_one() -> None:
    unmeasured = block(7000)
    with allocator_peak():
        measured = block(9000)
    with allocator_peak() as peak:
        del unmeasured, measured
        block(2000)
    assert (peak.bytes, peak.held) == (2000, 0)


def test_other_threads_allocations_and_frees_count() -> None:
    def on_a_thread(work) -> None:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    with allocator_peak() as peak:
        held = [block(4000)]
        on_a_thread(held.clear)
        on_a_thread(lambda: held.append(block(3000)))
        block(2000)
    assert (peak.bytes, peak.held) == (5000, 3000)


def test_mapped_weights_count_once_and_until_they_are_freed(tmp_path: Path) -> None:
    save_file({"a": block(40_000), "b": block(20_000)}, tmp_path / "weights")
    with allocator_peak() as peak:
        weights = load_file(tmp_path / "weights") | {"c": block(1000)}
        peak.include_mapped([*weights.values(), weights["a"][:5]])
        del weights["a"]
        block(30_000)
    assert (peak.bytes, peak.held) == (61_000, 21_000)
