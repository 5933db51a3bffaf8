"""What the sections train: rows of the full length, and tiny stand-ins for the models."""

from pathlib import Path

from transformers import AutoTokenizer, BertForMaskedLM, PreTrainedTokenizerBase, set_seed

from benchmarks.job import BenchmarkError, Settings
from benchmarks.sample import Row, read_lines
from easydp import tiny


def join_lines(lines: list[str], tokenizer: PreTrainedTokenizerBase, length: int) -> list[Row]:
    """Neighbouring lines, joined until truncation leaves exactly `length` tokens."""
    wanted = length - tokenizer.num_special_tokens_to_add()
    rows, pending, tokens = [], [], 0
    encoded = (
        tokenizer(lines, add_special_tokens=False, truncation=True, max_length=length)["input_ids"] if lines else []
    )
    for line, ids in zip(lines, encoded, strict=True):
        pending.append(line)
        tokens += len(ids)
        if tokens >= wanted:
            rows.append(Row(" ".join(pending), length))
            pending, tokens = [], 0
    return rows


def full_rows(path: Path | None, settings: Settings) -> list[Row]:
    assert path is not None
    rows = join_lines(read_lines(path), AutoTokenizer.from_pretrained(settings.model), settings.max_length)
    if len(rows) < (needed := settings.steps * settings.batch_size):
        raise BenchmarkError(f"{path} fills {len(rows)} rows of {settings.max_length} tokens, and {needed} are needed.")
    return rows


def save_tiny_bert(folder: Path) -> None:
    if not folder.exists():
        set_seed(0)
        BertForMaskedLM(tiny.config()).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
