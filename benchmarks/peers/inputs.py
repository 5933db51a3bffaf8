"""The model and data of a peer, as the transformers masked-LM example sets them up."""

from transformers import (
    AutoModelForMaskedLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    PreTrainedModel,
    set_seed,
)

from benchmarks.job import MASK_PROBABILITY, Job
from benchmarks.sample import read_lines

Example = dict[str, list[int]]


def load(job: Job) -> tuple[PreTrainedModel, list[Example], DataCollatorForLanguageModeling]:
    """The model, the rows tokenized ahead of time, and a collator that pads to each batch's longest row."""
    settings = job.settings
    set_seed(job.seed)
    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    examples = [
        dict(tokenizer(line, truncation=True, max_length=settings.max_length, return_special_tokens_mask=True))
        for line in read_lines(job.rows_file)
    ]
    tensor_cores = settings.device == "cuda" and settings.precision == "bf16"
    collator = DataCollatorForLanguageModeling(
        tokenizer, mlm_probability=MASK_PROBABILITY, pad_to_multiple_of=8 if tensor_cores else None
    )
    return AutoModelForMaskedLM.from_pretrained(settings.model, dtype="float32"), examples, collator


def loader_workers(job: Job) -> int:
    """On CPU the ranks have every core, and a worker could only take one from them."""
    return 2 if job.settings.device == "cuda" else 0
