"""When the launcher calls a stall, and whom it blames. test_faults.py does the same with real ranks."""

import faulthandler
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from traceback import FrameSummary

import pytest
import torch

from easydp import _torch
from easydp.cluster import frames, stalls
from easydp.cluster.board import Life, Mark, Phase, Progress
from easydp.cluster.failures import Ending, Kind
from easydp.cluster.stalls import Limits, Stall, StallWatch
from easydp.config import Config
from easydp.data.loader import Loader
from easydp.parallel.ranks import join
from easydp.supervisor import against_restart

WAITING = [[FrameSummary("/x/easydp/parallel/collectives.py", 1, "wait", line="")]]
BUSY = [[FrameSummary("/x/mine.py", 1, "forward", line="")]]


def at(step, phase, count=1, life=Life.RUNNING, compiling=False):
    return Mark(count, step, phase, life, compiling)


def first_stall(marks_at, frozen=(), limits=(10, 100)):
    watch = StallWatch(len(marks_at(0)), Limits(*limits))
    for second in range(300):
        if stall := watch.look(dict(enumerate(marks_at(second))), frozen, 1.0):
            return second, stall.suspects, stall.setting
    return None


@pytest.mark.parametrize(
    "slow",
    [at(0, Phase.START_UP), at(5, Phase.SAVING), at(5, Phase.EXPORT), at(6, Phase.FORWARD, compiling=True)],
    ids=str,
)
def test_waiting_for_what_may_be_slow_has_the_longer_limit(slow):
    waiting = at(6, Phase.BACKWARD)
    assert first_stall(lambda _: [waiting, slow]) == (100, [1], "run.slow_timeout=100")
    # The wait for it is not held against the rank that waited.
    goes_on = at(6, Phase.BACKWARD, count=2)
    assert first_stall(lambda second: [waiting, slow if second < 50 else goes_on])[0] == 59
    assert first_stall(lambda _: [waiting, slow], frozen=[1]) == (9, [1], "run.stall_timeout=10")


def test_a_rank_that_is_ahead_and_saving_excuses_none_that_is_behind():
    assert first_stall(lambda _: [at(5, Phase.SAVING), at(5, Phase.CALLBACKS)]) == (10, [1], "run.stall_timeout=10")


def test_ranks_that_keep_within_the_limit_raise_no_alarm():
    draw = random.Random(0)
    steps = [step for step in range(300) for _ in range(draw.randint(1, 9))]
    assert first_stall(lambda s: [at(steps[s], Phase.FORWARD, steps[s]), at(steps[s], Phase.UPDATE, steps[s])]) is None
    assert first_stall(lambda _: [at(1, Phase.FORWARD), at(0, Phase.START_UP)], [0], (None, None)) is None


def test_of_ranks_in_one_phase_the_one_outside_a_collective_is_behind():
    marks, stall = dict.fromkeys(range(5), at(3, Phase.BACKWARD)), Stall(list(range(5)), False, "")
    threads = dict.fromkeys(range(5), WAITING)
    assert stalls.culprits(stall, marks, threads | {4: BUSY}) == [4]
    report = stalls.describe(stall, [4], marks, threads | {4: BUSY})
    assert report == ['  File "/x/mine.py", line 1, in forward', "Waiting for it: ranks 0 to 3 at step 3, in backward."]
    assert "Every rank is waiting" in stalls.describe(stall, stalls.culprits(stall, marks, threads), marks, threads)[1]


def test_a_stall_in_the_data_thread_shows_that_threads_line(tmp_path):
    release, config = threading.Event(), Config()
    config.train.batch_size = config.train.micro_batch_size = 1

    class Rows(list):
        costs = torch.ones(1).numpy()

    def collate(rows, seeds):
        time.sleep(0.2)  # until the main thread waits
        with (tmp_path / "dump").open("w") as file:
            faulthandler.dump_traceback(file)
        release.set()
        raise LookupError

    with ThreadPoolExecutor(1) as other, pytest.raises(LookupError):
        other.submit(release.wait, 60)
        next(Loader(Rows([0]), collate, config, join()).training(range(1, 2)))
    stack = stalls.working_stack(at(1, Phase.DATA), frames.threads_in((tmp_path / "dump").read_text()))
    assert frames.show(stack)[-1] == "    faulthandler.dump_traceback(file)"


def test_the_board_shows_a_compilation(tmp_path):
    (_, seen), told = Progress.new_board(tmp_path / "board", 2), []
    progress = Progress(tmp_path / "board", 1)
    progress.mark(Phase.FORWARD, 7)

    def backend(graph, inputs):
        told.append(str(seen.now))
        return graph

    with _torch.while_compiling(progress.compiling):
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert [*told, str(seen.now)] == ["at step 7, compiling", "at step 7, in forward"]


def test_a_report_is_short_however_deep_and_wordy_the_error():
    def recurse(depth):
        if not depth:
            raise ValueError("\n".join(["\N{SNOWMAN}" * 10_000] * 100))
        torch.nn.Sequential(torch.nn.Identity()).apply(lambda _: recurse(depth - 1))

    progress = Progress()
    with pytest.raises(ValueError) as caught:
        recurse(50)
    progress.fail(caught.value)
    assert len(progress.failure.text.splitlines()) < 20 and "in recurse" in progress.failure.text


def test_when_a_restart_is_made():
    one = Ending(Kind.RAISED, 0, 0, "", step=4, cause="KeyError")
    others = [replace(one, step=3), replace(one, cause="ValueError")]
    assert against_restart(one, others, 3) is None
    assert "launch.max_restarts" in against_restart(one, others, 2)
    assert "not tried again" in against_restart(one, [replace(one, rank=1)], 3)
    assert against_restart(replace(one, final=True), [], 3) == ""
