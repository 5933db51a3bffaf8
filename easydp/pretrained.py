"""Hugging Face models and tokenizers: checked before ranks start, loaded in fp32, exported whole."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForMaskedLM, AutoTokenizer

from easydp import hub, tiny
from easydp.config import ModelConfig
from easydp.errors import UsageError
from easydp.memory.trace import planned_device
from easydp.wording import first_line

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

AutoClass = Any  # such as AutoModelForMaskedLM; these classes have no public base class

_missing_weights: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()


def load_tokenizer(config: ModelConfig) -> PreTrainedTokenizerBase:
    if config.name == tiny.NAME:
        return tiny.tokenizer()
    try:
        tokenizer = hub.load(AutoTokenizer, config.name)
    except UsageError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exception for a damaged file
        raise UsageError(f"model.name={config.name}: its tokenizer cannot be loaded: {first_line(error)}") from None
    # Given no files, transformers builds a tokenizer of special tokens alone, and every word is unknown.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UsageError(
            f"model.name={config.name} has no tokenizer files (tokenizer.json, vocab.txt or the like). "
            "Put the model in a folder and add them with tokenizer.save_pretrained."
        )
    return tokenizer


def load_model(config: ModelConfig, auto_class: AutoClass) -> PreTrainedModel:
    """The model on the CPU, in fp32 and in training mode. Random weights come from torch's generator.

    Inside a memory plan it has shapes only, and no weight is read.
    """
    if not _is_pretrained(config) or planned_device():
        return _build(config, auto_class)
    model, report = hub.load(
        auto_class,
        config.name,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # its own error only points to a report that is not shown
    )
    if report["mismatched_keys"]:
        name, saved, expected = min(report["mismatched_keys"])
        raise UsageError(
            f"model.name={config.name}: {name} has shape {tuple(saved)} in the weights but {tuple(expected)} "
            "by config.json. Restore the config that the weights were saved with."
        )
    _missing_weights[model] = sorted(report["missing_keys"])
    return model.train()


def describe_model(config: ModelConfig, model: nn.Module) -> str:
    """A line for the summary. `model` is what `load_model` returned, or a module that contains it."""
    count = sum(parameter.numel() for parameter in model.parameters())
    size = f"{count / 1e6:,.1f}M" if count >= 1e6 else f"{count:,}"
    line = f"{config.name}, {'pretrained' if _is_pretrained(config) else 'random weights'}, {size} parameters"
    if missing := [name for module in model.modules() for name in _missing_weights.get(module, [])]:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        line += f"; not in the checkpoint, so starting random: {missing[0]}{others}"
    return line


def check_model(config: ModelConfig, auto_class: AutoClass, max_length: int, weights: bool = True) -> None:
    """Raise `UsageError` for whatever would stop the ranks from using the model, and download its files."""
    with torch.device("meta"):  # shapes only: no memory is taken and no weight is read
        outline = _build(config, auto_class)
    tokenizer = load_tokenizer(config)
    if auto_class is AutoModelForMaskedLM and tokenizer.mask_token is None:
        raise UsageError(
            f"model.name={config.name} has a tokenizer without a mask token, which masked-LM training needs. "
            "Choose a model such as google-bert/bert-base-uncased."
        )
    embedded = getattr(outline.config.get_text_config(), "vocab_size", None) or len(tokenizer)
    if len(tokenizer) > embedded:
        raise UsageError(
            f"model.name={config.name} has {len(tokenizer):,} tokens in its tokenizer but embeds only "
            f"{embedded:,}. Use the model's own tokenizer, or call resize_token_embeddings and save it again."
        )
    if (longest := _longest_row(outline)) is not None and max_length > longest:
        raise UsageError(
            f"data.max_length={max_length} is beyond the {longest} positions of {config.name}: "
            f"set it to {longest} or less."
        )
    if max_length <= (special := tokenizer.num_special_tokens_to_add()):
        raise UsageError(
            f"data.max_length={max_length} leaves no room for text beside the {special} special tokens of "
            f"{config.name}: set it to {special + 1} or more."
        )
    if weights and _is_pretrained(config):
        hub.fetch_weights(config.name)


def save(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Write what `from_pretrained` loads. `folder` appears whole or not at all, and replaces an older one."""
    partial, older = (folder.with_name(f".{folder.name}.{state}") for state in ("partial", "older"))
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with hub.quiet():
            model.save_pretrained(partial)
            tokenizer.save_pretrained(partial)
        for weights in partial.glob("*.safetensors"):  # written for their owner alone, whatever the umask
            shutil.copymode(partial / "config.json", weights)
        if folder.exists():
            shutil.rmtree(older, ignore_errors=True)
            folder.rename(older)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(older, ignore_errors=True)


def _is_pretrained(config: ModelConfig) -> bool:
    return config.pretrained and config.name != tiny.NAME


def _architecture(name: str) -> PreTrainedConfig:
    if name == tiny.NAME:
        return tiny.config()
    try:
        return hub.load(AutoConfig, name)
    except Exception as error:  # from the HTTP client, the JSON parser or the config's own validation
        raise hub.explain(name, error) from None


def _build(config: ModelConfig, auto_class: AutoClass) -> PreTrainedModel:
    architecture = _architecture(config.name)
    try:
        with hub.quiet():
            return auto_class.from_config(architecture, dtype=torch.float32, trust_remote_code=False)
    except ValueError as error:
        if auto_class.__name__ not in str(error):
            raise hub.explain(config.name, error) from None
        raise UsageError(
            f"model.name={config.name} is a {architecture.model_type} model, which has no "
            f"{auto_class.__name__.removeprefix('AutoModelFor')} head. "
            f"Choose a model that transformers.{auto_class.__name__} loads."
        ) from None


def _longest_row(model: PreTrainedModel) -> int | None:
    positions = getattr(model.config, "max_position_embeddings", None)
    for name, module in model.named_modules():
        # RoBERTa and its kin number positions from just after the padding index.
        padding = getattr(module, "padding_idx", None)
        if positions and name.endswith("position_embeddings") and padding is not None:
            return positions - padding - 1
    return positions
