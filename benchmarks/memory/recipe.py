"""The bert recipe with a meter in each rank, for `recipe._target_`."""

from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from benchmarks import ranks
from benchmarks.job import Job
from benchmarks.memory.meter import RankMeter
from easydp import pretrained
from easydp.memory.trace import planned_device
from easydp.recipes.bert import MaskedLanguageModel
from easydp.trainer import Trainer


class Metered(MaskedLanguageModel):
    def model(self, device: torch.device) -> nn.Module:
        if planned_device():
            return super().model(device)
        meter, load, fit = RankMeter(device), pretrained.load_model, Trainer.fit

        def load_and_count(*args: Any, **kwargs: Any) -> nn.Module:
            model = load(*args, **kwargs)
            if device.type == "cpu":
                meter.peak.include_mapped([*model.parameters(), *model.buffers()])
            return model

        def fit_and_report(trainer: Trainer) -> dict[str, Any]:
            summary = fit(trainer)
            figures = meter.finish()
            if ranks.is_first():
                Job.read(Path(trainer.run.dir).parent).write_result(figures)
            return summary

        # No method of a recipe is called on every rank once the run is over.
        patch.object(Trainer, "fit", fit_and_report).start()
        with patch.object(pretrained, "load_model", load_and_count):
            return super().model(device)
