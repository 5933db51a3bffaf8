"""One rank of a run. The launcher starts it, with torchrun's environment and EASYDP_RUN_DIR."""

import faulthandler
import os
import signal
import sys
import traceback
from pathlib import Path
from types import FrameType

from easydp.cluster.failures import log_path, record_error
from easydp.cluster.orphans import die_with
from easydp.config_file import load_config
from easydp.targets import locate

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
SECONDS_TO_EXIT = 10


def main() -> int:
    """Train, and return the exit status."""
    folder, rank = Path(os.environ["EASYDP_RUN_DIR"]), int(os.environ["RANK"])
    die_with(int(os.environ["EASYDP_LAUNCHER_PID"]))
    _redirect_output(log_path(folder, rank), keep_stdout=rank == 0)
    faulthandler.enable()
    try:
        for number in STOP_SIGNALS:
            signal.signal(number, _interrupt)
        _train(folder)
    except (Exception, KeyboardInterrupt) as error:
        _ignore_stop_signals()
        # The others may be inside a collective, where tearing the process group down can wait for ever.
        signal.alarm(SECONDS_TO_EXIT)
        traceback.print_exc()
        record_error(folder, rank, error, getattr(error, "memory_report", None))
        return 1
    return 0


def _train(folder: Path) -> None:
    # Imported here so that whatever the libraries print or raise on import goes to the log.
    from easydp.callbacks.defaults import default_callbacks
    from easydp.memory import exhausted
    from easydp.memory.plan import Plan
    from easydp.parallel import ranks
    from easydp.trainer import Trainer

    config = load_config(folder / "config.yaml")
    plan, trainer = Plan.load(folder / "plan.json"), None
    try:
        trainer = Trainer(locate(config.recipe["_target_"])(config), default_callbacks(config))
        trainer.fit()
    except Exception as error:
        if exhausted.is_out_of_memory(error):
            used = exhausted.in_use(trainer.model, trainer.optimizer) if trainer else exhausted.in_use(None, None)
            traceback.clear_frames(error.__traceback__)  # they hold the activations, and reporting needs memory too
            vars(error)["memory_report"] = exhausted.compare(plan, used, config)
        raise
    ranks.leave()


def _redirect_output(log: Path, keep_stdout: bool) -> None:
    """Redirect the descriptors, not `sys.stderr`, because native libraries write straight to them."""
    with log.open("a") as file:
        os.dup2(file.fileno(), 2)
        if not keep_stdout:
            os.dup2(file.fileno(), 1)


def _interrupt(number: int, frame: FrameType | None) -> None:
    _ignore_stop_signals()  # a second one must not cut short the closing of the run's files
    raise KeyboardInterrupt


def _ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


if __name__ == "__main__":
    sys.exit(main())
