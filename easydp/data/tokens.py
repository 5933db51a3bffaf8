"""Rows of token ids, and the text that the config names as such rows."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from easydp.config import DataConfig
from easydp.data.builtin import python_docs
from easydp.data.text import TextRows, read_lines
from easydp.errors import UsageError
from easydp.wording import count

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CHUNK_ROWS = 1000  # the tokenizer's output takes far more memory than the ids that are kept of it


@dataclass(eq=False)
class TokenRows:
    """Row i is `ids[offsets[i]:offsets[i + 1]]`, special tokens included."""

    ids: NDArray[np.int32]
    offsets: NDArray[np.int64]
    max_length: int
    truncated: int = 0  # rows that were cut at max_length
    source: str = ""
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.lengths: NDArray[np.int64] = np.diff(self.offsets)
        self.ids.flags.writeable = False  # masking a row in place would change every later epoch

    @classmethod
    def from_texts(
        cls,
        texts: Sequence[str],
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        source: str = "",
        notes: Sequence[str] = (),
    ) -> TokenRows:
        # A call leaves its truncation settings in the tokenizer, and they would be exported with it.
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.truncation_side = "right"
        chunks, lengths, truncated = [np.empty(0, np.int32)], [0], 0
        for start in range(0, len(texts), _CHUNK_ROWS):
            rows, cut = _tokenize(list(texts[start : start + _CHUNK_ROWS]), tokenizer, max_length)
            chunks.append(np.fromiter(chain.from_iterable(rows), np.int32))
            lengths += map(len, rows)
            truncated += cut
        return cls(np.concatenate(chunks), np.cumsum(lengths), max_length, truncated, source, notes)

    @property
    def costs(self) -> NDArray[np.int64]:
        return self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> NDArray[np.int32]:
        index = range(len(self))[index]
        return self.ids[self.offsets[index] : self.offsets[index + 1]]

    def describe(self) -> str:
        parts = [count(len(self), "row"), f"{len(self.ids):,} tokens"]
        if self.truncated:
            parts.append(f"{self.truncated:,} cut at {self.max_length}")
        counts = ", ".join([*parts, *self.notes])
        return f"{self.source}: {counts}" if self.source else counts


def load_text(config: DataConfig, tokenizer: PreTrainedTokenizerBase) -> tuple[TokenRows, TokenRows | None]:
    """The training rows and the held-out rows. Only the built-in text comes with held-out rows of its own."""

    def from_files(key: str, source: str) -> TokenRows:
        text = _read(key, source)
        return TokenRows.from_texts(text.rows, tokenizer, config.max_length, source, text.notes())

    def built_in(texts: list[str]) -> TokenRows:
        return TokenRows.from_texts(texts, tokenizer, config.max_length, "the Python reference (built in)")

    held_out = None if config.eval is None else from_files("eval", config.eval)
    if config.train is not None:
        return from_files("train", config.train), held_out
    train_texts, held_out_texts = python_docs()
    return built_in(train_texts), built_in(held_out_texts) if held_out is None else held_out


def check_text(config: DataConfig) -> None:
    """Raise `UsageError` unless every file that the config names can be read."""
    for key, source in (("train", config.train), ("eval", config.eval)):
        if source is not None:
            _read(key, source)


def _read(key: str, source: str) -> TextRows:
    try:
        return read_lines(source)
    except UsageError as error:
        raise UsageError(f"data.{key}: {error}") from None


def _tokenize(texts: list[str], tokenizer: PreTrainedTokenizerBase, max_length: int) -> tuple[list[list[int]], int]:
    """The rows, and how many were cut. One token more than fits tells a cut row from one that just fits."""
    encoded = tokenizer(
        texts,
        truncation=True,
        max_length=max_length + 1,
        return_special_tokens_mask=True,
        return_attention_mask=False,
        return_token_type_ids=False,
    )
    cut = 0
    for row, special in zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True):
        if len(row) > max_length:
            del row[-1 - special[::-1].index(0)]
            cut += 1
    return encoded["input_ids"], cut
