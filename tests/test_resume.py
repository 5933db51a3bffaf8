"""The trainer, stopped and resumed."""

import json
import math
import shutil

import pytest
import torch
from torch import nn

from easydp import Callback, CheckpointError
from easydp.callbacks.files import RunFiles
from easydp.checkpoint import folder as checkpoints
from easydp.errors import RunError
from easydp.parallel.ranks import join
from easydp.recipes.bert import MaskedLanguageModel
from in_process import Collect, assert_same_run, build

ROWS = ["the name of a class", "is bound to the object", "when a function is called", "in a block", "a list of names"]


class StopAt(Callback):
    """It counts its steps over all resumes. Only the last rank asks."""

    def __init__(self, stop):
        self.stop, self.seen = stop, 0

    def on_step(self, run, step):
        self.seen += 1
        assert self.seen == step
        if run.rank == run.world_size - 1 and step + 1 == self.stop:
            run.requests.stop()

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Counting(MaskedLanguageModel):
    collated = 0

    def collate(self, rows, seeds):
        self.collated += len(rows)
        return super().collate(rows, seeds)


def go(folder, *overrides, stop=None, recipe=Counting, callbacks=()):
    """From the folder's newest checkpoint, to step `stop` or the end."""
    saved = list(checkpoints.by_step(folder / "checkpoints").values())
    join().exchange(None)
    callbacks = [RunFiles(), StopAt(stop), *callbacks]
    trainer = build(overrides, folder, callbacks, recipe, checkpoint=saved[-1] if saved else None)
    return trainer.fit() | {"collated": getattr(trainer.recipe, "collated", None)}


def logged(folder):
    found = Collect()
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    found.records = [{key: value for key, value in line.items() if not key.startswith("perf/")} for line in lines]
    return found


def kept(folder):
    return list(checkpoints.by_step(folder / "checkpoints"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """Three steps are an epoch, and its last batch is short."""
    path = tmp_path_factory.mktemp("text") / "rows.txt"
    path.write_text("\n".join(f"{one} {other}" for one in ROWS for other in ROWS[:3]))
    return [f"data.train={path}", f"data.eval={path}", "train.batch_size=6", "train.micro_batch_size=2"]


@pytest.mark.parametrize(
    "layout", [["train.precision=fp16"], ["parallel.shard=full", "train.clip_norm=null", "optimizer=muon"]], ids=str
)
def test_a_resume_is_bit_identical_mid_epoch_and_in_later_epochs(ranks, tmp_path, text, layout):
    settings = [*text, *layout, "train.steps=9", "train.eval_every=5", "checkpoint.every=3"]
    ranks.run(2, go, tmp_path / "whole", *settings)
    for stop in (2, 5, 9):  # an evaluation is due at the last two
        summary, _ = ranks.run(2, go, tmp_path / "parts", *settings, stop=stop)
        assert (summary["status"], summary["steps"], kept(tmp_path / "parts")[-1]) == ("interrupted", stop, stop)
    assert not (tmp_path / "parts" / "model").exists()
    summaries = ranks.run(2, go, tmp_path / "parts", *settings)
    assert summaries[0]["status"] == "finished"
    assert logged(tmp_path / "parts").records == logged(tmp_path / "whole").records
    weights = [(tmp_path / run / "model" / "model.safetensors").read_bytes() for run in ("whole", "parts")]
    assert weights[0] == weights[1]
    assert sum(summary["collated"] for summary in summaries) < 2 * 15  # one evaluation, and no step's rows


def test_a_resume_on_other_layouts_is_the_same_run(ranks, tmp_path, text):
    settings = [*text, "train.steps=20", "train.clip_norm=null"]
    ranks.run(1, go, tmp_path / "whole", *settings)
    for stop, world_size, *layout in [
        (4, 3, "parallel.shard=optimizer"),
        (8, 2, "parallel.shard=full", "memory.recompute=full"),
        (11, 1, "train.step_in_backward=false"),
        (16, 2, "parallel.shard=none"),
        (None, 2, "parallel.shard=optimizer", "train.step_in_backward=false"),
    ]:
        ranks.run(world_size, go, tmp_path / "parts", *settings, *layout, stop=stop)
    assert_same_run(logged(tmp_path / "parts"), logged(tmp_path / "whole"))


def test_steps_after_the_checkpoint_are_logged_once(ranks, tmp_path, text):
    settings = [*text, "train.steps=7", "train.eval_every=2", "checkpoint.every=4", "checkpoint.best=null"]
    ranks.run(1, go, tmp_path, *settings)
    expected = logged(tmp_path).records
    shutil.rmtree(tmp_path / "checkpoints" / "step-7")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "train/lo')
    ranks.run(1, go, tmp_path, *settings)
    assert logged(tmp_path).records == expected
    assert len((tmp_path / "logs" / "metrics-undone.jsonl").read_text().splitlines()) == 3 + 2 + 1


def test_a_longer_run_and_an_accepted_change_take_effect(ranks, tmp_path, text):
    settings = [*text, "schedule.warmup=0"]
    ranks.run(1, go, tmp_path, *settings, "train.steps=2")
    ranks.run(1, go, tmp_path, *settings, "train.steps=4", "optimizer.lr=4e-3")
    ranks.run(1, go, tmp_path, *settings, "train.steps=5", "optimizer=sgd", "optimizer.lr=5e-3", "train.precision=fp16")
    assert logged(tmp_path).series("train/lr") == pytest.approx([1e-3, 0.5e-3, 2e-3, 1e-3, 1e-3])
    with pytest.raises(AssertionError, match="training rows are not those"):
        ranks.run(1, go, tmp_path, *settings, "data.max_length=5", "checkpoint.allow_changes=[optimizer.lr]")


class BestAtFour(MaskedLanguageModel):
    step = 0

    def loss(self, model, batch):
        self.step += model.training
        return super().loss(model, batch) * (1 if model.training or self.step == 4 else 10)


class SaveAtOne(Callback):
    def on_start(self, run):
        run.requests.save()

    def on_step(self, run, step):
        assert step != 3 or kept(run.dir)[0] == 1


def test_the_best_and_the_last_stay_and_a_callback_may_ask_for_one(ranks, tmp_path, text):
    settings = [*text, "train.micro_batch_size=6", "train.eval_every=2", "checkpoint.every=5", "train.steps=12"]
    ranks.run(1, go, tmp_path, *settings, stop=8, recipe=BestAtFour, callbacks=[SaveAtOne()])
    assert kept(tmp_path) == [4, 5, 8]
    ranks.run(1, go, tmp_path, *settings, "checkpoint.keep=1", "checkpoint.background=false")
    best = min((r for r in logged(tmp_path).records if r["step"] and "eval/loss" in r), key=lambda r: r["eval/loss"])
    assert kept(tmp_path) == sorted({best["step"], 12})


class StopsInEvaluation(Counting):
    def loss(self, model, batch):
        self.trained = getattr(self, "trained", False) or model.training
        if self.trained and not model.training:
            self.requests.stop()
        return super().loss(model, batch)


def _stop_in_evaluation(folder, settings):
    trainer = build(settings, folder, [RunFiles(), StopAt(None)], StopsInEvaluation)
    trainer.recipe.requests = trainer.run.requests
    return trainer.fit()["status"]


def test_an_evaluation_that_is_cut_short_is_not_logged_and_is_made_up_for(ranks, tmp_path, text):
    settings = [*text, "train.steps=1"]
    assert ranks.run(2, _stop_in_evaluation, tmp_path, settings) == ["interrupted"] * 2
    assert logged(tmp_path).series("eval/examples") == [15]
    ranks.run(2, go, tmp_path, *settings)
    assert logged(tmp_path).series("eval/examples") == [15, 15]


class Unsavable(nn.Module):
    def get_extra_state(self):
        return object()


class WithUnsavable(MaskedLanguageModel):
    def model(self, device):
        model = super().model(device)
        model.extra = Unsavable()
        return model


def test_a_model_that_cannot_be_saved_still_trains_with_a_warning_and_a_callback_is_refused_early(tmp_path, capsys):
    assert go(tmp_path / "a", "train.steps=2", "checkpoint.every=1", recipe=WithUnsavable)["status"] == "finished"
    assert "NO checkpoints, and cannot be resumed. model/extra._extra_state is a" in capsys.readouterr().out
    callback = Callback()
    callback.state_dict = lambda: {"file": object()}
    with pytest.raises(CheckpointError, match=r"callback\.Callback/file is a"):
        go(tmp_path / "b", "train.steps=9", callbacks=[callback])
    assert logged(tmp_path / "b").series("step")[-1] == 1


class WithNorm(MaskedLanguageModel):
    """In its second pass, rank 0's loss is as `recipe.fault` says."""

    passes = 0

    def model(self, device):
        model = super().model(device)
        model.norm = nn.BatchNorm1d(2, device=device)
        return model

    def loss(self, model, batch):
        self.passes += model.training
        fault = self.config.recipe["fault"] if model.training and (model.ranks.rank, self.passes) == (0, 2) else None
        inputs = torch.arange(4.0).view(2, 2) * (math.nan if fault == "input" else 1)
        loss = super().loss(model, batch) + model.norm(inputs).square().mean() + (math.inf if fault == "loss" else 0)
        if fault == "no items":
            batch.items = 0
            return loss * 0 + math.nan
        return loss


def _with_fault(folder, fault):
    found = Collect()
    trainer = build(["train.steps=3", f"+recipe.fault='{fault}'"], folder, [found], WithNorm)
    trainer.fit()
    assert all(value.isfinite().all() for value in trainer.model.state_dict().values())
    return [r for r in found.records if "train/loss" in r], sorted(trainer.train_data.order.batch(2).tolist())


@pytest.mark.parametrize("fault", ["input", "loss"])
def test_a_step_that_is_not_finite_is_logged_with_its_rows_and_spoils_no_buffer(ranks, tmp_path, fault):
    for records, rows in ranks.run(2, _with_fault, tmp_path, fault):
        assert [(r.get("train/skipped"), r.get("train/rows")) for r in records] == [
            (None, None),
            (1, rows),
            (None, None),
        ]
        assert [r["train/lr"] for r in records] == pytest.approx([1e-3, 1e-3, 0.5e-3])


def test_weights_that_are_not_finite_are_neither_saved_nor_exported(tmp_path):
    with pytest.raises(RunError, match=r"weights are not finite \(.*embeddings"):
        go(tmp_path, "train.steps=1", "optimizer.eps=0")
    assert kept(tmp_path) == [] and not (tmp_path / "model").exists()


class BadSteps(MaskedLanguageModel):
    step = 0

    def loss(self, model, batch):
        self.step += model.training
        return super().loss(model, batch) * (math.nan if model.training and self.step not in (1, 3) else 1)


def test_a_save_waits_for_a_finite_step_so_divergence_pushes_no_checkpoint_out(tmp_path):
    with pytest.raises(RunError, match="in the 3 steps up to step 6"):
        go(tmp_path, "checkpoint.every=2", "train.bad_steps_limit=3", recipe=BadSteps)
    assert kept(tmp_path) == [3]


def test_a_nan_from_a_batch_with_no_items_counts_for_nothing(ranks, tmp_path):
    ((records, _),) = ranks.run(1, _with_fault, tmp_path, "no items")
    assert records[1]["train/loss"] == records[1]["train/grad_norm"] == 0
