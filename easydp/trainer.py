"""The one training loop."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from easydp import precision
from easydp.blocks import repeated_blocks
from easydp.callbacks.base import Callback, Record, Run
from easydp.callbacks.provenance import provenance
from easydp.data.batch import Batch
from easydp.data.loader import Loader, Work
from easydp.describe import describe_loop, describe_memory
from easydp.divergence import Divergence
from easydp.fast import cpu
from easydp.memory.recompute import recompute
from easydp.metrics import StepLog, peak_memory_bytes
from easydp.optim.build import build_optimizer, build_schedule
from easydp.parallel.ranks import join
from easydp.parallel.wrapper import EasyDataParallel
from easydp.recipe import Recipe


class Trainer:
    """Trains `recipe` on this rank. Its config must have been through `easydp.settings.resolve`."""

    def __init__(self, recipe: Recipe, callbacks: Sequence[Callback] = ()) -> None:
        self.recipe, self.callbacks, self.config = recipe, callbacks, recipe.config
        config, train = self.config, self.config.train
        assert config.run.dir and config.parallel.shard, "the config has not been resolved"
        self.ranks = ranks = join()

        train_rows, eval_rows = recipe.datasets()
        self.train_data = Loader(train_rows, recipe.collate, config, ranks)
        self.eval_data = Loader(eval_rows, recipe.collate, config, ranks) if eval_rows else None
        steps = train.steps
        if steps is None:
            steps = math.ceil(round((train.epochs or 0) * self.train_data.order.steps_per_epoch, 6))

        torch.manual_seed(train.seed)
        module = recipe.model(ranks.device).train()
        self._save_memory(module)
        tuning = self._accelerate(module)
        self.model = EasyDataParallel(
            module,
            shard=config.parallel.shard,
            shard_size=config.parallel.shard_size,
            reduce_dtype=torch.bfloat16 if config.parallel.reduce_dtype == "bf16" else None,
        )
        self.scaler = precision.loss_scaler(train.precision, ranks.device)
        self.optimizer = self.model.prepare_optimizer(
            build_optimizer(config.optimizer, module),
            in_backward=train.step_in_backward,
            clip_norm=train.clip_norm,
            scaler=self.scaler,
        )
        self.schedule = build_schedule(config.schedule, self.optimizer, steps)

        description = recipe.describe(module) | describe_loop(config, self.train_data, self.optimizer, steps)
        description |= describe_memory(config, module) | tuning | {"folder": config.run.dir}
        self.run = Run(config, Path(config.run.dir), ranks.rank, ranks.world_size, steps, len(train_rows), description)
        self.log = StepLog(ranks.device, "train/partial" if self.optimizer.updates_at_once else "train/skipped")
        self.summary: dict[str, Any] = {
            "steps": 0,
            "world_size": ranks.world_size,
            "train_examples": len(train_rows),
        }
        self._divergence = Divergence(train.precision, steps)
        cuda = ranks.device.type == "cuda"
        self._generator = torch.cuda.default_generators[ranks.device.index] if cuda else torch.default_generator

    def fit(self) -> dict[str, Any]:
        """Evaluate, train, evaluate and export. Returns the summary."""
        try:
            for callback in self.callbacks:
                callback.on_start(self.run)
            self._train()
            if self.run.steps:
                self._export()
            peaks = self.ranks.exchange(peak_memory_bytes(self.ranks.device))
            self._divergence.check_result()  # after the export, as one bad last batch leaves the weights sound
            self.summary.update(status="finished", peak_memory_bytes=max(peaks))
        except KeyboardInterrupt:
            self.summary.update(status="interrupted")
            raise
        except BaseException as error:
            self.summary.update(status="failed", error=f"{type(error).__name__}: {error}")
            raise
        finally:
            self._end()
        return self.summary

    def _train(self) -> None:
        steps, every = range(1, self.run.steps + 1), self.config.train.eval_every
        self.evaluate(0)
        self.log.restart_clock()
        for step, work in zip(steps, self.train_data.training(steps), strict=True):
            self.train_step(step, work)
            self.summary["steps"] = step
            for callback in self.callbacks:
                callback.on_step(self.run, step)
            pause = step == self.run.steps or (every and step % every == 0)
            if pause or self.log.due:
                self._report(self.log.fetch())
                self._divergence.check()
            if pause:
                self.evaluate(step)
                self.log.restart_clock()

    def train_step(self, step: int, work: Work) -> None:
        """One update, on the loss summed over every rank's micro-batches and divided by their labelled items."""
        items, tokens, _ = self.ranks.sum(work.counts)
        items = items.clamp(min=1)
        weight = self.ranks.world_size / items  # the wrapper averages over ranks, and a sum is wanted
        total = torch.zeros((), device=self.ranks.device)
        for batch, seed in zip(work.batches, work.seeds, strict=True):
            self._generator.manual_seed(seed)
            with self.model.no_sync(batch is not work.batches[-1] or bool(work.fillers)):
                total += self._backward(batch, weight)
        for batch in work.fillers:
            with self.model.filler():
                self._backward(batch, weight)
        if not work.batches and not work.fillers:
            self.model.sync_gradients()

        lr = self.optimizer.param_groups[0]["lr"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scaler.update()
        self.schedule.step()
        assert isinstance(self.optimizer.grad_norm, Tensor)
        self.log.add(step, lr, self.ranks.sum(total) / items, self.optimizer.grad_norm, tokens)

    def _backward(self, batch: Batch, weight: Tensor) -> Tensor:
        with self._autocast():
            loss = self.recipe.loss(self.model, batch)
        self.scaler.scale(loss * weight).backward()
        return loss.detach()

    def evaluate(self, step: int) -> None:
        """Report the held-out loss."""
        self.model.sync_buffers()
        if self.eval_data is not None:
            results = self.evaluate_on(self.eval_data.evaluation())
            self.summary.update(results)
            self._report([{"step": step, **results}])

    @torch.no_grad()
    def evaluate_on(self, works: Iterable[Work]) -> Record:
        """Ranks may have different numbers of batches."""
        sums = torch.zeros(4, dtype=torch.float64, device=self.ranks.device)
        self.model.eval()
        with self._autocast():
            for work in works:
                sums[1:] += work.counts
                for batch in work.batches:
                    sums[0] += self.recipe.loss(self.model, batch)
                for batch in work.fillers:
                    self.recipe.loss(self.model, batch)
        self.model.train()
        loss, items, _, rows = self.ranks.sum(sums).tolist()
        return {"eval/loss": loss / max(items, 1), "eval/examples": int(rows), "eval/items": int(items)}

    def _export(self) -> None:
        # Fully sharded weights are gathered on the host, as they may not fit on one device.
        module = self.model.unwrap("cpu") if self.config.parallel.shard == "full" else self.model.module
        self.model.hide_buckets()
        if self.ranks.rank == 0:
            self.recipe.export(module, self.run.dir / "model")
            self.summary["model"] = str(self.run.dir / "model")

    def _save_memory(self, module: nn.Module) -> None:
        memory = self.config.memory
        policy, fraction = memory.recompute or "none", memory.recompute_fraction
        if policy != "none" or memory.offload:
            fraction = 1.0 if fraction is None else fraction
            recompute(module, policy, blocks=memory.blocks, fraction=fraction, offload=memory.offload)

    def _accelerate(self, module: nn.Module) -> dict[str, str]:
        """Compiled blocks share one graph, and leave gradients to arrive block by block for the hooks."""
        if self.config.train.compile:
            for block in repeated_blocks(module) or [module]:
                block.compile(dynamic=True)
        elif self.ranks.device.type == "cpu" and self.config.fast.cpu_tuning:
            return {"cpu tuning": cpu.tune(module)}
        return {}

    def _autocast(self) -> torch.autocast:
        return precision.autocast(self.config.train.precision, self.ranks.device, self.config.parallel.shard != "full")

    def _report(self, records: list[Record]) -> None:
        self._divergence.observe(records)
        for callback in self.callbacks if records else ():
            callback.on_metrics(self.run, records)

    def _end(self) -> None:
        """Every callback hears of the end, even if the device or another callback has failed."""
        self.summary.setdefault("peak_memory_bytes", peak_memory_bytes(self.ranks.device))
        if self.ranks.rank == 0:
            self.summary.update(provenance())
        with ExitStack() as ending:
            for callback in reversed(self.callbacks):
                ending.callback(callback.on_end, self.run, self.summary)
            self._report(self.log.fetch())
