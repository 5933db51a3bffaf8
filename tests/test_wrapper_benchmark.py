"""The wrapper benchmark's meters, fairness and verdicts. Nothing here asserts a speed."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.job import BenchmarkError
from benchmarks.wrapper import __main__ as command
from benchmarks.wrapper import rank, report, workloads
from benchmarks.wrapper.contenders import SECTIONS
from benchmarks.wrapper.counts import count_step, fake_group
from benchmarks.wrapper.gradient_meter import GradientMeter, Peaks
from benchmarks.wrapper.task import Record, Task
from harness import RankPool

CPU = torch.device("cpu")
WEIGHT = 32 * 32 * 4  # bytes


def layers() -> nn.Module:
    return nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(4)))


def backward(model: nn.Module) -> None:
    model(torch.ones(100, 32)).sum().backward()  # activations outweigh a gradient, so counting one would show


def peaks_with(hook: Callable[[Tensor], object]) -> Peaks:
    """Of one backward pass, in which each gradient is given to `hook` and then freed."""

    def take(p: Tensor) -> None:
        hook(p.grad)
        p.grad = None

    model = layers()
    for p in model.parameters():
        p.register_post_accumulate_grad_hook(take)
    with GradientMeter(model) as meter:
        backward(model)
    return meter.peaks


def names(section: str) -> list[str]:
    return [contender.name for contender in SECTIONS[section]]


@pytest.mark.parametrize("fused", [True, False])
def test_a_plain_loop_holds_the_whole_gradient_and_optimizer_state_is_none_of_it(fused: bool) -> None:
    model = layers()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, fused=fused)
    with GradientMeter(model) as meter:
        for _ in range(2):
            backward(model)
            optimizer.step()
            optimizer.zero_grad()
    assert meter.peaks == Peaks(4 * WEIGHT, 0, 4 * WEIGHT)


def test_the_meter_follows_views_copies_and_kept_buffers() -> None:
    kept, buffer = [], torch.empty(3, 32, 32)
    assert peaks_with(lambda grad: None).total == WEIGHT
    assert peaks_with(lambda grad: kept.append(grad[0])).total == 4 * WEIGHT
    assert peaks_with(lambda grad: kept.append(torch.cat([grad, grad]))).total == 9 * WEIGHT
    assert peaks_with(lambda grad: buffer[0].copy_(grad)).total == 4 * WEIGHT
    assert peaks_with(lambda grad: kept.append(grad) or grad.untyped_storage().resize_(0)).total == WEIGHT


def test_the_meter_tells_receive_buffers_apart() -> None:
    with fake_group(2):
        peaks = peaks_with(lambda grad: dist.irecv(torch.empty_like(grad[:16]), 1).wait())
    assert peaks == Peaks(WEIGHT, WEIGHT // 2, WEIGHT + WEIGHT // 2)


def test_counts_show_work_that_grows_with_the_ranks() -> None:
    model = layers()
    optimizer = torch.optim.AdamW(model[0].parameters())

    def step() -> None:
        backward(model)
        for peer in range(1, dist.get_world_size()):
            dist.isend(model[0].weight.grad, peer).wait()
        optimizer.step()
        model.zero_grad()

    with fake_group(2):
        few = count_step(model, step)
    with fake_group(12):
        many = count_step(model, step)
    assert (few.collectives, many.collectives) == (1, 11)
    assert many.operations == few.operations + 10
    assert many.python_calls > few.python_calls
    assert few.updated_elements == many.updated_elements == 32 * 32


def test_sharding_divides_the_elements_that_a_rank_updates() -> None:
    task = Task("scale", workloads.MANY_PARAMETERS, names("scale"), ranks=4, fake=True, tiny=True)
    updated = {record["contender"]: record["updated_elements"] for record in rank.run(task, CPU)}
    whole = sum(p.numel() for p in workloads.build(task.model, tiny=True).model.parameters())
    assert updated.pop("easydp") == updated.pop("easydp-in-backward") == whole
    assert 0 < updated.pop("easydp-adafactor") < whole
    assert updated == pytest.approx(dict.fromkeys(updated, whole / 4), rel=0.1)


def test_the_models_have_the_sizes_that_their_names_promise() -> None:
    with torch.device("meta"):
        bert, resnet, many = (workloads.build(name).model for name in (*workloads.MODELS, workloads.MANY_PARAMETERS))
    assert (bert.num_parameters(), resnet.num_parameters()) == (109_514_298, 25_557_032)
    assert len(list(many.parameters())) == 1000


@pytest.mark.parametrize("model", workloads.MODELS)
def test_all_contenders_train_alike(ranks: RankPool, model: str) -> None:
    task = Task("models", model, [*names("models"), "plain"], tiny=True)
    *wrapped, alone = (record["loss"] for record in ranks.run(2, rank.run, task, CPU)[0])
    assert wrapped == pytest.approx([wrapped[0]] * len(wrapped), abs=1e-5)
    assert alone != pytest.approx(wrapped[0], abs=1e-4)  # so ranks that shared nothing would show


def test_gradients_are_metered_on_real_ranks(ranks: RankPool) -> None:
    task = Task("gradients", "bert-base", names("gradients"), tiny=True)
    replicated, sharded = ranks.run(2, rank.run, task, CPU)[0]
    assert 0 < replicated["gradients"] <= replicated["total"] <= replicated["limit"]
    assert 0 < sharded["received"] < sharded["total"] <= sharded["limit"]


def record(section: str, contender: str, **figures: Any) -> Record:
    return {"section": section, "model": "m", "fake": False, "contender": contender, **figures}


def verdicts(records: list[Record]) -> list[bool]:
    assert report.render(records).count("**missed**") == sum(not each.met for each in report.targets(records))
    return [target.met for target in report.targets(records)]


def test_speed_is_set_against_the_fastest_peer_and_memory_against_zero() -> None:
    runs = [("ddp", 3, 1), ("zero", 2, 3), ("fsdp2", 4, 1), ("easydp", 2.5, 1), ("easydp-full", 3.5, 1)]
    runs += [("easydp-optimizer-in-backward", seconds, 2) for seconds in (1, 1.9, 9)]
    records = [record("models", name, seconds=s, peak_memory_bytes=peak, loss=1.0) for name, s, peak in runs]
    assert verdicts(records) == [False, True, True, True, True]
    records[1] |= {"peak_memory_bytes": 2, "loss": 1.01}
    assert verdicts(records) == [False, True, True, False, False]


def test_the_other_targets_can_be_missed() -> None:
    times = {"ddp": 2, "easydp": 3, "easydp-full": 3.1}
    assert verdicts([record("overhead", name, seconds=seconds) for name, seconds in times.items()]) == [True, False]
    peaks = {"gradients": 9, "received": 4, "total": 11, "limit": 10, "whole": 50}
    assert verdicts([record("gradients", "easydp-in-backward", **peaks)]) == [True, False]
    counts = {"collectives": 100, "operations": 100, "python_calls": 100, "updated_elements": 100}
    for change, met in [({"updated_elements": 1}, True), ({"collectives": 101}, False), ({"python_calls": 110}, False)]:
        sizes = {8: counts, 64: counts | change, 1024: counts}
        assert verdicts([record("scale", "easydp", ranks=size, **own) for size, own in sizes.items()]) == [met]


def test_the_command_prints_tables_and_writes_json(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    out = tmp_path / "new" / "figures.json"
    small = ["--tiny", "--device=cpu", "--repeats=1", "--steps=1", f"--out={out}"]
    command.main([*small, "--sections", "overhead", "--contenders", "ddp", "easydp"])
    saved = json.loads(out.read_text())
    runs = [(each["contender"], each["fake"]) for each in saved["records"]]
    assert runs == [("ddp", False), ("easydp", False), ("ddp", True), ("easydp", True)]
    assert len(saved["targets"]) == 2
    assert capsys.readouterr().out.count("| DistributedDataParallel |") == 2


def test_a_failed_run_is_named_and_the_others_go_on(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    def execute(task: Task, *_: object) -> list[Record]:
        if task.contenders == ["ddp"]:
            raise BenchmarkError("out of memory")
        return [record("models", *task.contenders, seconds=1, peak_memory_bytes=1, loss=1)]

    monkeypatch.setattr(command, "execute", execute)
    out = tmp_path / "figures.json"
    with pytest.raises(SystemExit, match="resnet-50, 2 ranks: ddp"):
        command.main(["--sections=models", "--models=resnet-50", "--device=cpu", "--repeats=1", f"--out={out}"])
    assert len(json.loads(out.read_text())["records"]) == len(SECTIONS["models"]) - 1
