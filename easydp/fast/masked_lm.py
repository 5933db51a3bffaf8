"""A stock masked LM, its loss, and whichever parts of the fast path are switched on for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from easydp.data.masking import Ints, MaskedRows, rows_and_columns
from easydp.fast import head, packed
from easydp.fast.kernels import Kernel, Rows
from easydp.fast.packed import Packing


@dataclass(frozen=True)
class Parts:
    """The stock padded model is `Parts()`."""

    kernel: Kernel | None = None  # rows are packed, and this attends within them
    masked_head: bool = False
    trim_last_layer: bool = False  # needs a kernel


@dataclass(frozen=True)
class Inputs:
    model: dict[str, Any]  # the stock model's keyword arguments
    positions: Tensor  # of the labels, among the flattened `input_ids`
    labels: Tensor


class MaskedLM(nn.Module):
    """Calling it on what `collate` made gives the summed loss. `model` keeps its own modules and weights."""

    def __init__(self, model: PreTrainedModel, pad_id: int) -> None:
        super().__init__()
        self.model, self.pad_id = model, pad_id
        self.training = model.training
        self.parts = Parts()
        self._undo: list[Callable[[], None]] = []
        tables = [m for name, m in model.named_modules() if name.endswith("position_embeddings")]
        self._position_padding: int | None = getattr(tables[0], "padding_idx", None) if tables else None

    def use(self, parts: Parts) -> None:
        """Switch to `parts`, unchecked: `easydp.fast.probe` finds those that are exact."""
        while self._undo:
            self._undo.pop()()
        self.parts = parts
        if parts.kernel:
            self._undo.append(packed.pack_attention(self.model))
        if parts.trim_last_layer:
            self._undo.append(packed.trim_last_layer(self.model))

    def collate(self, rows: MaskedRows, verify: bool = False) -> Inputs:
        row, column = rows_and_columns(rows.lengths)
        labels = torch.from_numpy(rows.labels)
        if kernel := self.parts.kernel:
            positions = torch.from_numpy(rows.positions)
            kept_rows = Rows.of(np.bincount(row[rows.positions]), kernel)
            model = {
                "input_ids": torch.from_numpy(rows.ids)[None],
                "position_ids": torch.from_numpy(self._position_ids(rows.ids, column))[None],
                "packing": Packing(kernel, Rows.of(rows.lengths, kernel), positions, kept_rows, verify),
            }
            return Inputs(model, positions, labels)
        real = np.arange(rows.lengths.max()) < rows.lengths[:, None]
        ids = np.full(real.shape, self.pad_id)
        ids[real] = rows.ids
        model = {
            "input_ids": torch.from_numpy(ids),
            "attention_mask": torch.from_numpy(real.astype(np.int64)),
        }
        return Inputs(model, torch.from_numpy((row * real.shape[1] + column)[rows.positions]), labels)

    def forward(self, inputs: Inputs) -> Tensor:
        if not self.parts.masked_head:
            return F.cross_entropy(self.logits(inputs).float(), inputs.labels, reduction="sum")
        hidden, decoder = head.run_to_decoder(self.model, inputs.model)
        vocabulary = self.model.get_output_embeddings().out_features
        return head.summed_cross_entropy(self._labelled(hidden, inputs), decoder, inputs.labels, vocabulary)

    def logits(self, inputs: Inputs) -> Tensor:
        """At the labelled positions."""
        if not self.parts.masked_head:
            return self._labelled(self.model(**inputs.model, return_dict=True).logits, inputs)
        hidden, decoder = head.run_to_decoder(self.model, inputs.model)
        return decoder(self._labelled(hidden, inputs))

    def _labelled(self, per_token: Tensor, inputs: Inputs) -> Tensor:
        if self.parts.trim_last_layer:
            return per_token.squeeze(0)
        length = inputs.model["input_ids"].shape[1]  # some models pad further by themselves
        return per_token[:, :length].flatten(0, 1).index_select(0, inputs.positions)

    def _position_ids(self, ids: Ints, column: Ints) -> Ints:
        """RoBERTa and its kin count from just after the padding index, and skip any padding token in the text."""
        if (padding := self._position_padding) is None:
            return column
        real = ids != padding
        seen = np.cumsum(real)
        before_row = (seen - real)[np.arange(len(ids)) - column]
        return (seen - before_row) * real + padding
