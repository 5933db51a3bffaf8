"""Kills a random rank or the launcher at random moments, and resumes on a random layout.

The seed fixes whom each kill is for, at what kind of moment, and the layouts. Where a kill lands also depends on the
machine. A run that reaches its end is compared with the undisturbed one, and the next is begun.
"""

import argparse
import json
import random
import re
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from safetensors.torch import load_file

from benchmarks.chaos.launches import ChaosError, Launch
from benchmarks.command import positive, unwind_on_sigterm
from easydp.checkpoint import folder as checkpoints
from easydp.checkpoint.manifest import CheckpointError

EXPERIMENT = ["logger=none", "memory.plan=false", "train.precision=fp32", "checkpoint.every=2", "checkpoint.keep=1"]
EXPERIMENT += ["train.batch_size=12", "train.micro_batch_size=2", "train.eval_every=25"]
DEFAULT_RECIPE = ["recipe=bert", "model=tiny", "data.max_length=32"]
FIRST_LAYOUT = ["launch.nproc=2", "parallel.shard=optimizer"]
MOMENTS = ("start-up", "training", "training", "a save", "a save")
TOLERANCE = 1e-4
_STARTS_FROM = re.compile(r"^resumed +after step ([\d,]+)|Restarting from (?:step-(\d+)|the beginning)", re.M)


@dataclass
class Tally:
    kills: Counter[tuple[str, str]] = field(default_factory=Counter)  # by victim and moment
    torn_saves: int = 0  # kills that left a checkpoint half written
    layouts: set[tuple[str, ...]] = field(default_factory=set)
    runs: int = 0
    weight_gap: float = 0.0
    loss_gap: float = 0.0


class Chaos:
    def __init__(self, options: argparse.Namespace, recipe: list[str], root: Path) -> None:
        self._options, self._root, self._draw = options, root, random.Random(options.seed)
        flags = [argument for argument in recipe if argument.startswith("-")]
        overrides = [argument for argument in recipe if not argument.startswith("-")]
        self._arguments = [*flags, *EXPERIMENT, f"train.steps={options.steps}", *overrides]
        self._launches = 0
        self.tally = Tally()

    def run(self) -> None:
        with closing(self._launch(self._root / "undisturbed", FIRST_LAYOUT)) as launch:
            launch.until(lambda: False)
            if launch.process.returncode:
                raise ChaosError(f"The undisturbed run failed:\n{launch.log.read_text()}")
        while self.tally.kills.total() < self._options.kills:
            self.tally.runs += 1
            folder = self._root / f"run-{self.tally.runs}"
            while not self._disturb(folder):
                pass
            self._compare(folder, self._root / "undisturbed")

    def _launch(self, folder: Path, layout: list[str]) -> Launch:
        self._launches += 1
        return Launch([*self._arguments, *layout], folder, self._root / f"launch-{self._launches}.log")

    def _layout(self) -> list[str]:
        choices = {"launch.nproc": range(1, self._options.ranks + 1), "parallel.shard": ("none", "optimizer", "full")}
        choices |= {"train.step_in_backward": ("true", "false"), "memory.recompute": ("none", "full")}
        layout = [f"{key}={self._draw.choice(values)}" for key, values in choices.items()]
        return FIRST_LAYOUT if self._options.same_layout else layout

    def _disturb(self, folder: Path) -> bool:
        """One launch, until a kill that it does not recover from by itself. Returns whether the run has finished."""
        layout, restarts = self._layout(), self._draw.choice([0, 1])
        self.tally.layouts.add(tuple(layout))
        floors = [_newest(folder)]  # what each start of the ranks must not fall behind
        launch = self._launch(folder, [*layout, f"launch.max_restarts={restarts}"])
        victim = None
        try:
            for _ in range(restarts + 1):
                if victim != "launcher" and self.tally.kills.total() < self._options.kills:
                    victim = self._kill(launch, floors) or victim
            launch.until(lambda: launch.ranks() and False)
        finally:
            left = launch.close()
        text, status = launch.log.read_text(errors="replace"), launch.process.returncode
        if left:
            raise ChaosError(f"{left} processes outlived the launcher: see {launch.log}")
        if (
            status
            and victim != "launcher"
            and not (victim and re.search(r"^Rank \d+ was killed by SIGKILL", text, re.M))
        ):
            raise ChaosError(f"The run failed by itself, with status {status}:\n{text[-3000:]}")
        self._check_checkpoints(folder, text, floors)
        return status == 0

    def _kill(self, launch: Launch, floors: list[int]) -> str | None:
        """Returns the victim, or None if the launch ended first."""
        draw = self._draw
        victim, moment, delay, pick = (
            draw.choice(["launcher", "rank"]),
            draw.choice(MOMENTS),
            draw.random(),
            draw.random(),
        )
        begun, logged = _newest(launch.folder), launch.steps_logged()
        torn_before = launch.partial_saves()
        if not launch.until(launch.ranks):
            return None
        if moment == "start-up":
            time.sleep(delay * 8 * self._options.pause)
        elif launch.until(lambda: _newest(launch.folder) > begun or launch.steps_logged() > logged):
            time.sleep(delay * self._options.pause)
        ranks = launch.ranks()
        if moment == "a save":
            launch.until(lambda: launch.partial_saves() - torn_before, poll=0.001)
        if not ranks or not launch.running:
            return None
        floors.append(_newest(launch.folder))
        try:
            (launch.process if victim == "launcher" else ranks[int(pick * len(ranks))]).kill()
        except psutil.NoSuchProcess:
            floors.pop()
            return None
        self.tally.kills[victim, moment] += 1
        print(f"kill {self.tally.kills.total()}: a {victim} in {moment}, after step-{floors[-1]}", flush=True)
        launch.until(lambda: not set(ranks) & set(launch.ranks()))
        self.tally.torn_saves += bool(launch.partial_saves() - torn_before)
        return victim

    def _check_checkpoints(self, folder: Path, log: str, floors: list[int]) -> None:
        """None that was ever seen is lost before a newer one is whole, and each start is from the newest."""
        try:
            for path in checkpoints.by_step(folder / "checkpoints").values():
                checkpoints.verify(path)
        except CheckpointError as error:
            raise ChaosError(str(error)) from None
        if _newest(folder) < max(floors) or any(folder.glob("checkpoints/*damaged*")):
            raise ChaosError(f"A checkpoint of {folder} was lost: there had been step-{max(floors)}.")
        if "\nfolder " in log and floors[0] and "\nresumed " not in log:
            raise ChaosError(f"{folder} started from the beginning, although it had step-{floors[0]}.")
        for found in _STARTS_FROM.finditer(log):
            floor, step = floors[0 if found[1] else 1], int((found[1] or found[2] or "0").replace(",", ""))
            if step < floor:
                raise ChaosError(f"{folder} went on from step {step}, although it had step-{floor}.")

    def _compare(self, folder: Path, undisturbed: Path) -> None:
        found, expected = (load_file(run / "model" / "model.safetensors") for run in (folder, undisturbed))
        weight_gap = max(float((found[name] - expected[name]).abs().max()) for name in expected)
        lines, others = (_losses(run) for run in (folder, undisturbed))
        if [key for key, _ in lines] != [key for key, _ in others]:
            raise ChaosError(f"{folder / 'metrics.jsonl'} does not have each step once.")
        loss_gap = max(abs(loss - other) for (_, loss), (_, other) in zip(lines, others, strict=True))
        if not max(weight_gap, loss_gap) <= (0 if self._options.same_layout else TOLERANCE):
            raise ChaosError(f"{folder} is another run: weights differ by {weight_gap:.1e}, losses by {loss_gap:.1e}.")
        self.tally.weight_gap = max(self.tally.weight_gap, weight_gap)
        self.tally.loss_gap = max(self.tally.loss_gap, loss_gap)


def _newest(folder: Path) -> int:
    """Twice, as a listing may miss both the checkpoint that is coming and the one that is going."""
    return max(step for _ in range(2) for step in [0, *checkpoints.by_step(folder / "checkpoints")])


def _losses(folder: Path) -> list[tuple[tuple[int, str], float]]:
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [((r["step"], key), r[key]) for r in records for key in ("train/loss", "eval/loss") if key in r]


def report(tally: Tally, steps: int) -> str:
    kills = ", ".join(f"{number} of a {victim} in {moment}" for (victim, moment), number in sorted(tally.kills.items()))
    return (
        f"{tally.kills.total()} kills: {kills}.\n"
        f"{tally.torn_saves} left a checkpoint half written. {len(tally.layouts)} layouts were used.\n"
        "No checkpoint was lost, and no process was left.\n"
        f"Runs of {steps} steps: {tally.runs}. Against the undisturbed one, their final weights differ by at most "
        f"{tally.weight_gap:.1e} and their losses by {tally.loss_gap:.1e}."
    )


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.chaos", description=__doc__, allow_abbrev=False)
    parser.epilog = (
        f"Other arguments go to easydp.launch, in place of {' '.join(DEFAULT_RECIPE)}. Paths must be absolute."
    )
    parser.add_argument("--kills", type=positive, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=positive, default=100, help="of each run")
    parser.add_argument("--ranks", type=positive, default=3, help="the most that a layout has")
    parser.add_argument(
        "--pause",
        type=float,
        default=0.5,
        help="the most seconds that a run trains before a kill; 8 times that in start-up",
    )
    parser.add_argument("--same-layout", action="store_true", help="keep one layout, and expect the same bits")
    options, recipe = parser.parse_known_args(arguments)
    unwind_on_sigterm()
    root = Path(tempfile.mkdtemp(prefix="easydp-chaos-"))
    chaos = Chaos(options, recipe or DEFAULT_RECIPE, root)
    try:
        chaos.run()
    except ChaosError as error:
        print(f"FAILED: {error}\nThe runs and their logs are in {root}", file=sys.stderr)
        return 1
    print(report(chaos.tally, options.steps))
    with suppress(OSError):
        shutil.rmtree(root)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
