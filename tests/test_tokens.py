import json
import random

import numpy as np
import pytest

from easydp import tiny
from easydp.config import DataConfig
from easydp.data.builtin import python_docs
from easydp.data.tokens import TokenRows, check_text, load_text
from easydp.errors import UsageError


@pytest.mark.parametrize("max_length", [3, 7, 20])
def test_rows_are_what_the_tokenizer_gives(max_length):
    rng = random.Random(max_length)
    words = ["the", "object", "unpronounceable", "語", "\u200b", "[SEP]", "[UNK]", "."]
    texts = [" ".join(rng.choices(words, k=rng.randint(1, 12))) for _ in range(2100)]
    tokenizer = tiny.tokenizer()
    rows = TokenRows.from_texts(texts, tokenizer, max_length)
    expected = tokenizer(texts, truncation=True, max_length=max_length)["input_ids"]
    assert [row.tolist() for row in rows] == expected
    assert rows.costs.tolist() == rows.lengths.tolist() == [len(row) for row in expected]
    assert rows.truncated == sum(len(row) > max_length for row in tokenizer(texts)["input_ids"])
    assert rows[np.int64(-1)].tolist() == expected[-1]


def test_a_row_is_a_view_that_cannot_be_masked_in_place():
    rows = TokenRows.from_texts(["the object"], tiny.tokenizer(), 8)
    assert rows[0].dtype == np.int32
    assert np.shares_memory(rows[0], rows.ids)
    with pytest.raises(ValueError, match="read-only"):
        rows[0][1] = 0


def test_tokenising_leaves_no_truncation_in_the_export(tmp_path):
    tokenizer = tiny.tokenizer()
    TokenRows.from_texts(["the object " * 20], tokenizer, 8)
    tokenizer.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "tokenizer.json").read_text())["truncation"] is None


def test_only_the_built_in_text_brings_held_out_rows(tmp_path):
    path = tmp_path / "rows.txt"
    path.write_text("the object\n\nthe object is a class\n")
    tokenizer, built_in = tiny.tokenizer(), len(python_docs()[0])
    assert [len(rows) for rows in load_text(DataConfig(), tokenizer)] == [built_in, 100]
    assert [len(rows) for rows in load_text(DataConfig(eval=str(path)), tokenizer)] == [built_in, 2]
    train, held_out = load_text(DataConfig(train=str(path), max_length=5), tokenizer)
    assert held_out is None
    assert train.describe() == f"{path}: 2 rows, 9 tokens, 1 cut at 5, 1 blank line skipped"


@pytest.mark.parametrize("key", ["train", "eval"])
def test_the_check_names_the_setting(tmp_path, key):
    with pytest.raises(UsageError, match=f"data.{key}: .*absent.txt does not exist"):
        check_text(DataConfig(**{key: str(tmp_path / "absent.txt")}))
