"""Masked-LM training of BERT, or any Hugging Face masked LM, on lines of text."""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from transformers import AutoModelForMaskedLM

from easydp import pretrained
from easydp.data.batch import Batch, Seeds
from easydp.data.masking import Masker
from easydp.data.tokens import TokenRows, check_text, load_text
from easydp.fast.masked_lm import MaskedLM, Parts
from easydp.fast.probe import speed_up
from easydp.precision import DTYPES
from easydp.recipe import Recipe


class MaskedLanguageModel(Recipe):
    def check(self) -> None:
        config = self.config
        check_text(config.data)
        pretrained.check_model(config.model, AutoModelForMaskedLM, config.data.max_length, not config.run.dry_run)

    def datasets(self) -> tuple[TokenRows, TokenRows | None]:
        self.tokenizer = tokenizer = pretrained.load_tokenizer(self.config.model)
        probability = self.config.data.mask_probability
        self.mask = Masker(len(tokenizer), tokenizer.all_special_ids, tokenizer.mask_token_id, probability)
        self.train, self.held_out = load_text(self.config.data, tokenizer)
        return self.train, self.held_out

    def model(self, device: torch.device) -> nn.Module:
        stock = pretrained.load_model(self.config.model, AutoModelForMaskedLM)
        self.lm = MaskedLM(stock, self.tokenizer.pad_token_id or 0).to(device)
        # The fast path is tried on short rows and the longest, where a limited attention window would show.
        sets = filter(None, (self.train, self.held_out))
        longest = max((rows[int(rows.lengths.argmax())] for rows in sets), key=len)
        sample = self.mask([longest[-2:], longest[-7:], longest], np.arange(3, dtype=np.uint64))
        train = self.config.train
        self.path = speed_up(self.lm, sample, self.config.fast, DTYPES[train.precision], train.compile)
        return self.lm

    def collate(self, rows: list, seeds: Seeds) -> Batch:
        masked = self.mask(rows, seeds)
        return Batch(self.lm.collate(masked), items=masked.items, tokens=len(masked.ids))

    def export(self, model: nn.Module, folder: Path) -> None:
        self.lm.use(Parts())
        pretrained.save(self.lm.model, self.tokenizer, folder)

    def describe(self, model: nn.Module) -> dict[str, str]:
        return {
            "model": pretrained.describe_model(self.config.model, model),
            "path": self.path,
            "data": self.train.describe(),
            "eval data": self.held_out.describe() if self.held_out else "none, so nothing is evaluated (see data.eval)",
        }
