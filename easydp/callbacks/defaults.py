"""The callbacks of every run."""

from easydp.callbacks.base import Callback
from easydp.callbacks.console import ConsoleReport
from easydp.callbacks.files import RunFiles
from easydp.callbacks.output import Output
from easydp.callbacks.wandb_logger import WandbLogger
from easydp.config import Config


def default_callbacks(config: Config, restarted: bool = False) -> list[Callback]:
    """In the order to call them: the result is on disk and on screen before anything waits for a network."""
    output = Output()
    callbacks = [RunFiles(), ConsoleReport(output, restarted)]
    if config.logger.name == "wandb":
        callbacks.append(WandbLogger(output))
    return callbacks
