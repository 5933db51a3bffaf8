"""`model=tiny`: a two-layer BERT with a tokenizer of its own, for trying things out without a network."""

import string
from collections import Counter
from functools import cache

from transformers import BertConfig, BertTokenizer

from easydp.data.builtin import python_docs

NAME = "tiny"
_VOCABULARY_SIZE = 2000
_POSITIONS = 512
_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_WORD_PIECES = 200


def config() -> BertConfig:
    return BertConfig(
        vocab_size=_VOCABULARY_SIZE,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=256,
        max_position_embeddings=_POSITIONS,
        hidden_dropout_prob=0.1,
        attention_probs_dropout_prob=0.1,
    )


def tokenizer() -> BertTokenizer:
    vocabulary = {token: index for index, token in enumerate(_vocabulary())}
    return BertTokenizer(vocab=vocabulary, model_max_length=_POSITIONS)


@cache
def _vocabulary() -> list[str]:
    """Characters, so that any English can be spelled; then the commonest word endings and words.

    The WordPiece trainer breaks ties differently in each process, and ranks must agree on every id.
    """
    backend = BertTokenizer().backend_tokenizer
    text = backend.normalizer.normalize_str(" ".join(python_docs()[0]))
    words = Counter(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text))
    endings = Counter(f"##{word[-size:]}" for word in words for size in (2, 3, 4) if len(word) > size + 1)
    letters = string.ascii_lowercase + string.digits
    tokens = [*_SPECIAL_TOKENS, *letters, *string.punctuation, *(f"##{letter}" for letter in letters)]
    tokens += [ending for ending, _ in endings.most_common(_WORD_PIECES)]
    tokens += [word for word, _ in words.most_common()]
    return list(dict.fromkeys(tokens))[:_VOCABULARY_SIZE]
