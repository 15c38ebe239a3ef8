"""Texts as rows of token ids: by a pretrained model's tokenizer, or else as hashed words."""

import functools
import itertools
import re
import threading
import unicodedata
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.data.model_names import ModelName

# Fixed, so that sites need agree on nothing, and disclose no word.
MOST_TOKENS = 256
HASHED_WORDS = 8192
# A pretrained model may have no padding token. Hashed words are padded with 0.
NO_TOKEN = -1

_TEXTS_AT_ONCE = 1024
LONGEST_TOKEN = 64
# Scripts without spaces go letter by letter. Marks are no `\w`, but belong to their word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0dff])+|\S")
# A tokenizer keeps its truncation as state.
TOKENIZING = threading.Lock()


def is_text(x: np.ndarray) -> bool:
    if x.dtype.kind == "O":
        return x.size > 0 and all(isinstance(each, str) for each in x.flat)
    return x.dtype.kind in "UT"


def vocabulary(pretrained: str) -> int:
    return len(tokenizer_of(pretrained)[0]) if pretrained else HASHED_WORDS


def token_ids(
    texts: Sequence[str], pretrained: str, notes: list[str], seconds: Sequence[str] = ()
) -> np.ndarray:
    """N x T int32, padded at the end. `seconds` has the second text of each pair."""
    length = tokenizer_of(pretrained)[1] if pretrained else MOST_TOKENS
    limits.check_decoded_size(f"{len(texts):,} texts", 4 * len(texts) * length)
    ids = np.full((len(texts), length), NO_TOKEN if pretrained else 0, np.int32)
    full = 0
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        sides = [
            [text[: LONGEST_TOKEN * length] for text in side[start : start + _TEXTS_AT_ONCE]]
            for side in filter(None, (texts, seconds))
        ]
        joined = map(" ".join, zip(*sides, strict=True))
        rows = _by_tokenizer(sides, pretrained) if pretrained else map(_hashed_words, joined)
        for row, tokens in zip(ids[start:], rows, strict=False):
            row[: len(tokens)] = tokens
            full += len(tokens) == length
    if full:
        notes.append(f"{full:,} of {len(texts):,} texts are cut off after {length} tokens")
    return ids


@functools.lru_cache(maxsize=4)
def tokenizer_of(pretrained: str) -> tuple[Any, int]:
    """With the most tokens of a text that the model takes."""
    name = ModelName.parse(pretrained)
    if name is None or name.library != "hf":
        raise SettingError("model", pretrained, "takes images, not text", "cnn")
    with name.loading() as transformers:
        tokenizer, config = new_tokenizer(transformers, name)
    return tokenizer, min(MOST_TOKENS, context_length(tokenizer, config) or MOST_TOKENS)


def new_tokenizer(transformers: Any, name: ModelName, **options: Any) -> tuple[Any, Any]:
    """With the model's config."""
    config = name.loaded_by(transformers.AutoConfig)
    if not takes_text(transformers, config):
        raise FedmooError("does not take text")
    tokenizer = name.loaded_by(transformers.AutoTokenizer, **options)
    # Without its files, transformers makes one that knows no word.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise FedmooError("has no tokenizer; save one into its folder")
    return tokenizer, config


def context_length(tokenizer: Any, config: Any) -> int:
    """The most tokens that a model takes, or 0 if it states no limit."""
    # RoBERTa's positions start after its padding id.
    spare = 2 * ("roberta" in config.model_type)
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or -1
    # XLNet's -1 means that there is no limit, and so does a tokenizer's 10^30.
    stated = (positions - spare, tokenizer.model_max_length)
    return int(min((each for each in stated if 0 < each < 2**30), default=0))


def takes_images(transformers: Any, config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING


def takes_text(transformers: Any, config: Any) -> bool:
    """A vocabulary alone does not tell: BEiT has one, and CANINE has none."""
    if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return True
    has_words = hasattr(config.get_text_config(), "vocab_size")
    return has_words and not takes_images(transformers, config)


def _by_tokenizer(sides: list[list[str]], pretrained: str) -> list[list[int]]:
    tokenizer, length = tokenizer_of(pretrained)
    with TOKENIZING:
        rows: list[list[int]] = tokenizer(*sides, truncation=True, max_length=length)["input_ids"]
    return rows


def _hashed_words(text: str) -> list[int]:
    words = WORD.finditer(unicodedata.normalize("NFKC", text).casefold())
    return [
        1 + zlib.crc32(word[0].encode(errors="replace")) % (HASHED_WORDS - 1)
        for word in itertools.islice(words, MOST_TOKENS)
    ]
