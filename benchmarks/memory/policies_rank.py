"""One rank of the real trainer, whose recompute policy changes from step to step."""

import sys
import time
from pathlib import Path

from benchmarks import ranks, runs
from benchmarks.job import Job
from benchmarks.memory.allocator import allocator_peak
from easydp.data.batch import Batch
from easydp.data.loader import Work
from easydp.launch import compose
from easydp.memory import replay
from easydp.memory.recompute import POLICIES, recompute
from easydp.recipes.bert import MaskedLanguageModel
from easydp.settings import resolve
from easydp.trainer import Trainer


def _timed(trainer: Trainer, step: int, work: Work) -> float:
    ranks.gather(None)  # they start together
    start = time.perf_counter()
    trainer.train_step(step, work)
    ranks.synchronize(trainer.ranks.device)
    return max(ranks.gather(time.perf_counter() - start))


def _activations(trainer: Trainer, batch: Batch) -> dict[str, int]:
    """The gradients must exist already, so that backward only adds to them."""
    device = trainer.ranks.device
    with allocator_peak(device) as forward:
        loss = trainer.recipe.loss(trainer.model, batch)
    del loss
    with allocator_peak(device) as both:
        trainer.recipe.loss(trainer.model, batch).backward()
    return {"held_bytes": max(ranks.gather(forward.held)), "peak_bytes": max(ranks.gather(both.bytes))}


def main(job: Job) -> None:
    settings = job.settings
    recipe = MaskedLanguageModel(resolve(compose(runs.easydp_overrides(job)), settings.device, settings.ranks))
    recipe.check()
    trainer = Trainer(recipe)
    replay.WATCHED_PASSES = 0  # each change of policy would otherwise make the next step a first one, which is watched
    seconds: dict[str, list[float]] = {policy: [] for policy in POLICIES}
    steps = range(1, trainer.run.steps + 1)
    for step, work in zip(steps, trainer.train_data.training(steps), strict=True):
        turn = step % len(POLICIES)
        for policy in POLICIES[turn:] + POLICIES[:turn]:
            recompute(trainer.model, policy)
            seconds[policy].append(_timed(trainer, step, work))

    figures, batch = {}, work.batches[0]
    with trainer.model.no_sync():
        recipe.loss(trainer.model, batch).backward()
        for policy in POLICIES:
            recompute(trainer.model, policy)
            figures[policy] = {"seconds": seconds[policy][settings.warmup :], **_activations(trainer, batch)}
    if ranks.is_first():
        job.write_result({"policies": figures})
    ranks.leave()


if __name__ == "__main__":
    main(Job.read(Path(sys.argv[1])))
