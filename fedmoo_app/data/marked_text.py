"""Texts as token ids with marks, for the tasks that score single tokens.

Samples are stored as N x T x 2, where T is the length of the longest. Each id has a mark of 1 if
the task scores it: a token of an answer, or the first token of a word.
"""

import datetime
import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.data.text import NO_TOKEN, TOKENIZING, context_length, new_tokenizer

Message = dict[str, str]
# A sample's ids and their marks.
_Row = tuple[list[int], list[int]]

# For a model that states no limit.
_USUAL_CONTEXT = 2048
# A prompt that fills the context is cut, so that this many tokens of its answer fit.
_ROOM_TO_ANSWER = 64
# For a causal model without a chat template. START stands for what its tokenizer puts first.
_PLAIN_TEMPLATE = (
    "{{ START }}{% for message in messages %}{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}{% endfor %}"
)
# Llama 3.2's template, among others, writes today's date into every prompt.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = datetime.date(2025, 1, 1)
_EXAMPLE = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True, slots=True)
class Passage:
    """A language model's sample: a chat, or else plain text. A prompt is yet to be continued."""

    text: str = ""
    messages: tuple[Message, ...] = ()
    is_prompt: bool = False


class LanguageTokenizer:
    """A language model's tokenizer, with its chat template and the token that ends an answer."""

    def __init__(self, name: ModelName) -> None:
        with name.loading() as transformers:
            self.tokenizer, config = new_tokenizer(transformers, name)
            self.is_seq2seq = bool(config.is_encoder_decoder)
            _check_generates(transformers, config)
            self.limit = context_length(self.tokenizer, config) or _USUAL_CONTEXT
            self._add_what_it_lacks(config.get_text_config())
            self._fix_the_date()
            self._before, after = ("", "") if self.is_seq2seq else self._around_an_answer()
            self.end = self._end_among(self._ids(after))
            # The model learns to write it, as Qwen3 does an empty thought, but it is no answer.
            self.opening = self.tokenizer.decode(self._ids(self._before), skip_special_tokens=True)

    def encode(self, passages: Sequence[Passage], notes: list[str], is_private: bool) -> np.ndarray:
        """Under privacy a chat that the template refuses has no scored token, and is no error."""
        rows, cut = [], 0
        with TOKENIZING:
            for passage in passages:
                try:
                    whole = self._row(passage)
                except FedmooError as error:
                    if not is_private:
                        raise
                    note = f"{error}, so such rows are not learned from"
                    notes += [note] * (note not in notes)
                    whole = [self.end] * 2, [0, 0]
                rows.append(self._shortened(*whole, passage))
                cut += len(rows[-1][0]) < len(whole[0])
        if cut:
            notes.append(
                f"{cut:,} of {len(rows):,} texts are cut to fit the model's {self.limit:,} tokens"
            )
        return _stacked(rows)

    def _row(self, passage: Passage) -> _Row:
        if self.is_seq2seq:
            return self._source_and_target(passage)
        if passage.is_prompt and passage.messages:
            ids = self._ids(self._rendered(passage.messages, is_prompt=True))
        elif passage.messages:
            return self._chat(passage.messages)
        else:
            ids = [*self._start, *self._ids(passage.text)]
        ids = ids or [self.end]
        if passage.is_prompt:
            return ids, [0] * len(ids)
        return [*ids, self.tokenizer.eos_token_id], [0] + [1] * len(ids)

    def _chat(self, messages: Sequence[Message]) -> _Row:
        """Each answer is scored up to the token that ends it."""
        text = self._rendered(messages)
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, spans = encoded["input_ids"], np.array(encoded["offset_mapping"]).reshape(-1, 2)
        marks, last = np.zeros(len(ids) + 1, int), 0
        for turn, message in enumerate(messages):
            # A greeting that opens the chat answers nothing.
            if turn and message["role"] == "assistant":
                start, _, end = self._span_of_answer(text, messages[: turn + 1], self._before)
                first, after = (spans[:, 1] <= start).sum(), int((spans[:, 0] < end).sum())
                # A template may put a space or a newline before its end token, or have none.
                if self.end in (following := ids[after : after + 3]):
                    last = after + following.index(self.end)
                else:
                    last = after if turn == len(messages) - 1 else after - 1
                marks[max(1, first) : last + 1] = 1
        return [*ids[:last], self.end], marks[: last + 1].tolist()

    def _span_of_answer(
        self, text: str, messages: Sequence[Message], before: str = ""
    ) -> tuple[int, int, int]:
        """In the `text` of a chat that begins with `messages`: where the prompt of the last one
        ends, and where its content starts and ends. A short answer may also occur in `before`.
        """
        prompt = self._rendered(messages[:-1], is_prompt=True)
        start = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071 - they are no paths
        answer = messages[-1]["content"].strip()
        skipped = len(before) * text.startswith(before + answer, start)
        if (found := text.find(answer, start + skipped)) < 0:
            raise FedmooError("the model's chat template changes or leaves out an answer")
        return start, found, found + len(answer)

    def _source_and_target(self, passage: Passage) -> _Row:
        """The decoder learns a chat's last answer, and the encoder reads all that precedes it."""
        if not passage.messages:
            raise FedmooError(
                "an encoder-decoder model needs prompts with answers, not plain text; name the "
                "answers with label-column"
            )
        prompt = passage.messages if passage.is_prompt else passage.messages[:-1]
        if self.tokenizer.chat_template:
            source = self._ids(self._rendered(prompt, is_prompt=True))
        else:
            text = "\n".join(message["content"] for message in prompt)
            source = self.tokenizer(text, verbose=False)["input_ids"]
        source, target = source or [self.end], []
        if not passage.is_prompt:
            target = [*self._start, *self._ids(passage.messages[-1]["content"]), self.end]
        return source + target, [0] * len(source) + [1] * len(target)

    def _shortened(self, ids: list[int], marks: list[int], passage: Passage) -> _Row:
        """A prompt loses its start, since the answer follows its end. Other text loses its end."""
        limit, prompt = self.limit, marks.index(1) if 1 in marks else len(ids)
        if self.is_seq2seq:
            # As its tokenizer truncates: the source keeps its start and its end token.
            source = ids[: min(prompt, limit) - 1] + ids[prompt - 1 : prompt]
            target = ids[prompt : prompt + limit]
            return source + target, [0] * len(source) + [1] * len(target)
        if passage.is_prompt:
            start = max(0, len(ids) - limit + min(_ROOM_TO_ANSWER, limit // 4))
        else:
            start = max(0, min(len(ids) - limit, prompt - limit // 2))
        return ids[start : start + limit], marks[start : start + limit]

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids

    def _rendered(self, messages: Sequence[Message], is_prompt: bool = False) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=is_prompt
            )
        except Exception as error:
            roles = ", ".join(message["role"] for message in messages[:6])
            problem = f"the model's chat template refuses a chat with the roles {roles} ({error})"
            raise FedmooError(problem) from error
        return text

    @functools.cached_property
    def _start(self) -> list[int]:
        """The tokens that the tokenizer puts before a text."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        return list(encoded["input_ids"][: [*encoded["special_tokens_mask"], 0].index(0)])

    def _add_what_it_lacks(self, config: Any) -> None:
        """The export has this tokenizer, so plain transformers builds the same prompts."""
        tokenizer = self.tokenizer
        if tokenizer.eos_token is None:
            stated: Any = getattr(config, "eos_token_id", None)
            ends = np.ravel(stated).tolist()
            if ends[0] is None or ends[0] >= len(tokenizer):
                raise FedmooError("has no end-of-text token, so its answers could not end")
            tokenizer.add_special_tokens({"eos_token": tokenizer.convert_ids_to_tokens(ends[0])})
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        if not (tokenizer.chat_template or self.is_seq2seq):
            start = tokenizer.convert_ids_to_tokens(self._start)
            tokenizer.add_special_tokens({"extra_special_tokens": start}, False)
            tokenizer.chat_template = _PLAIN_TEMPLATE.replace("START", repr("".join(start)))

    def _fix_the_date(self) -> None:
        """So that a sample has the same tokens at every site, on a resume and in the export."""
        if self.tokenizer.chat_template and _TODAY.search(
            own := self.tokenizer.get_chat_template()
        ):
            self.tokenizer.chat_template = _TODAY.sub(
                lambda m: repr(_FIXED_DAY.strftime(m[2])), own
            )

    def _around_an_answer(self) -> tuple[str, str]:
        """What the template puts between the prompt and an answer, and after that answer."""
        chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "qzx"}]
        text = self._rendered(chat)
        start, found, end = self._span_of_answer(text, chat)
        return text[start:found], text[end:]

    def _end_among(self, following: Sequence[int]) -> int:
        """The first special token after an answer."""
        tokenizer = self.tokenizer
        special = {n for n, token in tokenizer.added_tokens_decoder.items() if token.special}
        ends = (each for each in following if each in special - {tokenizer.unk_token_id})
        return int(next(ends, tokenizer.eos_token_id))


def _check_generates(transformers: Any, config: Any) -> None:
    """BERT has a causal class too, in which each token would see the one that it must predict."""
    kind = type(config)
    if config.is_encoder_decoder:
        generates = kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    else:
        is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING or kind.model_type == "xlnet"
        generates = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        generates &= not is_encoder or getattr(config, "is_decoder", False)
    if not generates:
        raise FedmooError(
            f"is a {config.model_type} model, but task=language-model needs a causal model, such "
            "as GPT-2, or an encoder-decoder, such as T5"
        )


class WordTokenizer:
    """For lists of words. A sentence beyond the model's limit goes on in further windows.

    A row holds its windows one after another, and each but the last has `limit` tokens.
    """

    def __init__(self, name: ModelName) -> None:
        with name.loading() as transformers:
            # Byte-level tokenizers would otherwise read each word as the rest of another.
            self.tokenizer, config = new_tokenizer(transformers, name, add_prefix_space=True)
            self.limit = context_length(self.tokenizer, config) or _USUAL_CONTEXT

    def encode(self, sentences: Sequence[Sequence[str]], notes: list[str]) -> np.ndarray:
        with TOKENIZING:
            rows = list(map(self._row, sentences))
        if long := sum(len(ids) > self.limit for ids, _ in rows):
            notes.append(
                f"{long:,} of {len(rows):,} sentences are longer than the model's {self.limit:,} "
                "tokens, and are tagged in parts"
            )
        return _stacked(rows)

    def _row(self, words: Sequence[str]) -> _Row:
        tokenizer = self.tokenizer
        ids, firsts = self._windows(words)
        if len(firsts) < len(words):
            # A word that the tokenizer drops, such as a control character, still needs a tag.
            stand_in = tokenizer.unk_token or "?"
            ids, firsts = self._windows(
                [w if n in firsts else stand_in for n, w in enumerate(words)]
            )
        places = set(firsts.values())
        return ids or [0], [int(place in places) for place in range(len(ids) or 1)]

    def _windows(self, words: Sequence[str]) -> tuple[list[int], dict[int, int]]:
        """The ids, and the place of each word's first token."""
        windows = self.tokenizer(
            list(words) or [""],
            is_split_into_words=True,
            truncation=True,
            max_length=self.limit,
            return_overflowing_tokens=True,
        ).encodings
        firsts: dict[int, int] = {}
        for place, word in enumerate(word for window in windows for word in window.word_ids):
            if word is not None and words:
                firsts.setdefault(word, place)
        return [each for window in windows for each in window.ids], firsts


@functools.lru_cache(maxsize=4)
def language_tokenizer(pretrained: str) -> LanguageTokenizer:
    return LanguageTokenizer(transformers_name(pretrained))


@functools.lru_cache(maxsize=4)
def word_tokenizer(pretrained: str) -> WordTokenizer:
    return WordTokenizer(transformers_name(pretrained))


def transformers_name(model: str) -> ModelName:
    name = ModelName.parse(model)
    if name is None or name.library != "hf":
        problem = "must be hf:NAME for this task, which needs a pretrained model's tokenizer"
        raise SettingError("model", model, problem, _EXAMPLE)
    return name


def _stacked(rows: Sequence[_Row]) -> np.ndarray:
    width = max(len(ids) for ids, _ in rows)
    limits.check_decoded_size(
        f"{len(rows):,} texts of up to {width:,} tokens", 8 * len(rows) * width
    )
    x = np.zeros((len(rows), width, 2), np.int32)
    x[..., 0] = NO_TOKEN
    for stored, (ids, marks) in zip(x, rows, strict=True):
        stored[: len(ids)] = np.transpose([ids, marks])
    return x
