"""Language models and word taggers of transformers. Their input is N x 2 x T: ids and marks."""

import contextlib
import copy
import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.marked_text import LanguageTokenizer, language_tokenizer, word_tokenizer
from fedmoo_app.data.model_names import ModelName, quiet_transformers
from fedmoo_app.records.conventions import USUAL_CONVENTIONS
from fedmoo_app.records.schema import Schema
from fedmoo_app.tasks.networks.calling import trying
from fedmoo_app.tasks.pretrained.base import PaddedSample, padded_length
from fedmoo_app.tasks.pretrained.from_transformers import (
    ROUNDING,
    Transformer,
    cheapest_cuts,
    loaded,
    with_head,
    with_mask,
    without_full_mask,
)
from fedmoo_app.tasks.trial import trial_inputs

NEW_TOKENS = 256
# The most tokens of one pass, on a CPU and on a GPU. Each needs logits of the whole vocabulary.
_PASS_TOKENS = {True: 1024, False: 4096}
# A batch whose tokens x layers x width exceed this would keep about 4 GB of activations.
_MOST_KEPT = 2**25 + 2**23
_GENERATED_AT_ONCE = 32
# The tokens that computing a batch's common start once must save, to pay for its extra pass.
_LEAST_SAVED = 32

_GENERATING = """\
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
{inputs}
output = model.generate(**inputs)[0{new}]
text = tokenizer.decode(output, skip_special_tokens=True)"""
_FROM_CHAT = """\
chat = [{"role": "user", "content": prompt}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")"""
_FROM_TEXT = 'inputs = tokenizer(prompt, return_tensors="pt")'
_TAGGING = """\
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
best = model(**inputs).logits[0].argmax(dim=1).tolist()
tags = [model.config.id2label[best[inputs.word_to_tokens(n).start]] for n in range(len(words))]"""


class _TokenModel(Transformer):
    """It takes a batch in groups of like length, which need little padding."""

    def __init__(self, net: Any, head: list[str], tokenizer: Any, limit: int) -> None:
        super().__init__(net, head, tokenizer)
        self.limit = limit

    def train(self, mode: bool = True) -> Self:
        """Without dropout, so that a pass that is recomputed gives the same values."""
        super().train(False)
        self.training = mode
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self.outputs(x)

    def outputs(self, x: Tensor) -> Tensor:
        return self._outputs_of(self.net, x)

    def reading(self) -> object:
        return sorted(self.processor.get_vocab().items()), self.processor.chat_template

    def compared(self, net: Any, folder: Path, schema: Schema) -> Iterator[tuple[Tensor, Tensor]]:
        x = trial_inputs(schema).dense.mT
        yield x, self._outputs_of(net, x)

    @abstractmethod
    def _outputs_of(self, net: Any, x: Tensor) -> Tensor: ...

    def _in_groups(
        self, run: Callable[[list[Tensor]], list[Tensor]], rows: list[Tensor], may_pad: bool = True
    ) -> list[Tensor]:
        """What `run` makes of each row. A large batch recomputes its passes to save memory."""
        config, is_cpu = self.net.config.get_text_config(), rows[0].is_cpu
        width = getattr(config, "hidden_size", 1)
        size = sum(map(len, rows)) * width * getattr(config, "num_hidden_layers", 1)
        recomputes = torch.is_grad_enabled() and size > _MOST_KEPT
        order = sorted(range(len(rows)), key=lambda row: len(rows[row]))
        lengths = [len(rows[row]) for row in order]
        # A GPU gains more from large passes than it loses to padding.
        cuts = cheapest_cuts(lengths, (width if is_cpu else 1) if may_pad else math.inf)
        results: dict[int, Tensor] = {}
        for alike in torch.tensor(order).split_with_sizes(cuts):
            for group in torch.split(alike, max(1, _PASS_TOKENS[is_cpu] // len(rows[alike[-1]]))):
                some = [rows[row] for row in group]
                found = checkpoint(run, some, use_reentrant=False) if recomputes else run(some)
                results.update(zip(group.tolist(), found, strict=True))
        return [results[row] for row in range(len(rows))]

    def _padded(self, rows: Sequence[Tensor], side: str = "right") -> dict[str, Tensor]:
        pad = self.processor.pad_token_id or 0
        ids = pad_sequence(list(rows), True, -1, side)
        return {"input_ids": ids.where(ids >= 0, pad), "attention_mask": (ids >= 0).long()}

    def _lengthened(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """One row's inputs, each with zeros up to its `padded_length`."""
        return {
            name: nn.functional.pad(x, (0, padded_length(x.shape[1], self.limit) - x.shape[1]))
            for name, x in inputs.items()
        }


def _rows(x: Tensor) -> list[Tensor]:
    """Each sample as T x 2, without its padding."""
    lengths = (x[:, 0] >= 0).sum(dim=1).tolist()
    return [row[:length] for row, length in zip(x.mT, lengths, strict=True)]


class LanguageModel(_TokenModel):
    """For each sample it returns the summed loss, the scored tokens, and how many were wrong."""

    auto_class = "AutoModelForCausalLM"
    keeps_own_head = True
    # Whether it learned to answer prompts, and not to continue plain text.
    answers = True
    # Whether the start that all rows of a batch have, such as a system prompt, is computed once.
    shares_start = False
    # What its chat template puts before each answer.
    opening = ""

    def save(self, folder: Path, labels: Sequence[str], problem: str) -> str:
        with quiet_transformers():
            self.net.save_pretrained(folder)
        self.processor.save_pretrained(folder)
        is_chat = self.answers and self.processor.chat_template
        new = "" if self.net.config.is_encoder_decoder else ', inputs["input_ids"].shape[1] :'
        code = _GENERATING.format(inputs=_FROM_CHAT if is_chat else _FROM_TEXT, new=new)
        code += f".removeprefix({self.opening!r})" if self.opening else ""
        return f"model = transformers.{self.auto_class}.from_pretrained(folder)\n{code}"

    @torch.no_grad()
    def generate(self, x: Tensor, most: int) -> list[tuple[str, bool]]:
        """By greedy decoding: each prompt's answer, and whether it ended by itself."""
        prompts = [row[:, 0] for row in _rows(x)]
        order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
        found: dict[int, tuple[str, bool]] = {}
        ends = set(self.net.generation_config.eos_token_id)
        while order:
            # The next one sets the room for its group, so that no answer depends on the others.
            room, group = self._room(prompts[order[0]], most), list[int]()
            while order and len(group) < _GENERATED_AT_ONCE:
                prompt = prompts[order[0]]
                is_large = (len(group) + 1) * len(prompt) > 4 * _PASS_TOKENS[x.is_cpu]
                if group and (is_large or self._room(prompt, most) != room):
                    break
                group.append(order.pop(0))
            with quiet_transformers():
                new = self._continued([prompts[row] for row in group], room).tolist()
            for row, ids in zip(group, new, strict=True):
                length = next((n + 1 for n, each in enumerate(ids) if each in ends), 0)
                text = self.processor.decode(ids[: length or None], skip_special_tokens=True)
                found[row] = text.removeprefix(self.opening), length > 0
        return [found[row] for row in range(len(prompts))]

    def padded_alone(self, x: Tensor) -> PaddedSample | None:
        inputs, targets = self._inputs_and_targets(_rows(x))
        if not self.net.config.is_encoder_decoder:
            del inputs["attention_mask"]
        inputs, (places,) = (
            without_full_mask(self._lengthened(inputs)),
            torch.where(targets[0] >= 0),
        )
        length = inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]
        # The output layer gets a quarter of the places if those hold all that are scored.
        width = length // 4 if 0 < len(places) <= length // 4 else length
        inputs["places"] = nn.functional.pad(places, (0, width - len(places)))

        def finish(logits: Tensor) -> Tensor:
            due = targets[0, places].to(logits.device, non_blocking=True)
            loss = nn.functional.cross_entropy(logits[0, : len(due)].float(), due, reduction="sum")
            return torch.stack([loss, torch.full_like(loss, len(due)), torch.zeros_like(loss)])[
                None
            ]

        return PaddedSample(inputs, finish)

    def padded_outputs(self, inputs: dict[str, Tensor]) -> Tensor:
        inputs = with_mask(inputs)
        places, layer = inputs.pop("places"), self.net.get_output_embeddings()
        with layer.register_forward_pre_hook(lambda _, given: given[0][:, places]):
            logits: Tensor = self.net(**inputs, use_cache=False).logits
        return logits

    def _room(self, prompt: Tensor, most: int) -> int:
        return min(most, self.limit - len(prompt))

    def _continued(self, prompts: list[Tensor], room: int) -> Tensor:
        inputs = self._padded(prompts, "left")
        ids: Tensor = self.net.generate(**inputs, max_new_tokens=room)
        return ids[:, inputs["input_ids"].shape[1] :]

    @torch.no_grad()
    def try_sharing(self, transformers: Any, schema: Schema) -> None:
        """It needs a plain cache of keys and values, which recurrent models lack."""
        rows = _rows(trial_inputs(schema).dense.mT)
        rows[1][:2] = rows[0][:2]
        with contextlib.suppress(Exception), trying(self):
            kinds = set(map(type, _cache_after(self.net, rows[0][:2, 0]).layers))
            whole, shared = (self._sums(self.net, rows, start)[:, 0] for start in (0, 2))
            is_plain = kinds == {transformers.cache_utils.DynamicLayer}
            self.shares_start = is_plain and torch.allclose(shared, whole, ROUNDING)

    def _outputs_of(self, net: Any, x: Tensor) -> Tensor:
        is_common = ((x[:, 0] == x[0, 0]) & (x[:, 0] >= 0) & (x[:, 1] == 0)).all(dim=0)
        # The last of those may predict a scored token, and each row needs one that follows.
        start = int(is_common.cumprod(dim=0).sum()) - 2
        is_worthwhile = self.shares_start and start > 0 and start * (len(x) - 1) >= _LEAST_SAVED
        return self._sums(net, _rows(x), start if is_worthwhile else 0)

    def _sums(self, net: Any, rows: list[Tensor], start: int) -> Tensor:
        cache = _cache_after(net, rows[0][:start, 0]) if start else None

        def run(rows: list[Tensor]) -> list[Tensor]:
            inputs, targets = self._inputs_and_targets(rows)
            if cache is not None:
                inputs |= {_name_of_cache(net): _repeated(cache, len(rows)), "use_cache": True}
                inputs["attention_mask"] = nn.functional.pad(
                    inputs["attention_mask"], (start, 0), value=1
                )
            is_scored = targets >= 0
            logits, due = _scored_logits(net, inputs, is_scored).float(), targets[is_scored]
            losses = nn.functional.cross_entropy(logits, due, reduction="none")
            # An unknown token does not decode to the answer's text.
            unknown = self.processor.unk_token_id
            is_unknown = unknown not in (None, *self.net.generation_config.eos_token_id)
            is_wrong = (logits.argmax(dim=1) != due) | (is_unknown and due == unknown)
            by_token = torch.stack([losses, torch.ones_like(losses), is_wrong], dim=1)
            by_row = by_token.split_with_sizes(is_scored.sum(dim=1).tolist())
            return [each.sum(dim=0) for each in by_row]

        return torch.stack(self._in_groups(run, [row[start:] for row in rows]))

    def _inputs_and_targets(self, rows: list[Tensor]) -> tuple[dict[str, Any], Tensor]:
        """A place's target is the token that follows it, or -1 if that is not scored."""
        inputs = self._padded([row[:-1, 0] for row in rows])
        # No token sees the padding that follows it, and attention is faster without a mask.
        inputs["attention_mask"].fill_(1)
        targets = [row[1:, 0].where(row[1:, 1] > 0, -1) for row in rows]
        return inputs, pad_sequence(targets, True, -1)


class EncoderDecoder(LanguageModel):
    """A row has the encoder's tokens, and then the marked ones that the decoder must give."""

    auto_class = "AutoModelForSeq2SeqLM"

    def _room(self, prompt: Tensor, most: int) -> int:
        return min(most, self.limit - 1)

    def _continued(self, prompts: list[Tensor], room: int) -> Tensor:
        ids: Tensor = self.net.generate(**self._padded(prompts), max_new_tokens=room)
        return ids[:, 1:]

    def _inputs_and_targets(self, rows: list[Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        inputs = self._padded([row[row[:, 1] == 0, 0] for row in rows])
        targets = pad_sequence([row[row[:, 1] > 0, 0] for row in rows], True, -1)
        # The last place is never scored, but leaves one even if there is no answer.
        targets = nn.functional.pad(targets, (0, int(not targets.numel())), value=-1)
        start = self.net.generation_config.decoder_start_token_id
        shifted = nn.functional.pad(targets[:, :-1].clamp(min=0), (1, 0), value=start)
        return inputs | {"decoder_input_ids": shifted}, targets


def _cache_after(net: Any, ids: Tensor) -> Any:
    return net.base_model(input_ids=ids[None], use_cache=True)[_name_of_cache(net)]


def _name_of_cache(net: Any) -> str:
    """Transformers has renamed it."""
    return "cache" if "cache" in inspect.signature(net.forward).parameters else "past_key_values"


def _repeated(cache: Any, count: int) -> Any:
    """A pass adds to its cache, so each gets its own. Gradients flow back into the first."""
    own = copy.copy(cache)
    own.layers = list(map(copy.copy, cache.layers))
    own.batch_repeat_interleave(count)
    return own


def _scored_logits(net: Any, inputs: dict[str, Any], is_scored: Tensor) -> Tensor:
    """Only those places reach the output layer, which is often the model's largest product."""

    def select(_: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        return (given[0][is_scored][None],) if given[0].shape[:-1] == is_scored.shape else None

    with contextlib.ExitStack() as stack:
        if (layer := net.get_output_embeddings()) is not None:
            stack.enter_context(layer.register_forward_pre_hook(select))
        logits: Tensor = net(**{"use_cache": False} | inputs).logits
    return logits[is_scored] if logits.shape[:-1] == is_scored.shape else logits[0]


class Tagger(_TokenModel):
    """It returns the logits of each word's first token, and NaN beyond a sentence's last word."""

    auto_class = "AutoModelForTokenClassification"
    # False if padding changes its answers, as in ConvBERT and FNet.
    may_pad = True

    def save(self, folder: Path, labels: Sequence[str], problem: str) -> str:
        self.processor.save_pretrained(folder)
        return f"{super().save(folder, labels, problem)}\n{_TAGGING}"

    @torch.no_grad()
    def try_padding(self, schema: Schema) -> None:
        ids = trial_inputs(schema).dense[0, :, 0]
        with trying(self):
            padded = self.net(**self._padded([ids, ids[:-3]])).logits[1, :-3]
            alone = self.net(**self._padded([ids[:-3]])).logits[0]
        self.may_pad = bool((padded - alone).abs().max() <= ROUNDING * alone.abs().max())

    def padded_alone(self, x: Tensor) -> PaddedSample | None:
        (row,) = _rows(x)
        if len(row) > self.limit:
            return None
        inputs, (places,) = self._padded([row[:, 0]]), torch.where(row[:, 1] > 0)
        inputs = self._lengthened(inputs) if self.may_pad else inputs
        return PaddedSample(without_full_mask(inputs), lambda logits: logits[:, places])

    def padded_outputs(self, inputs: dict[str, Tensor]) -> Tensor:
        logits: Tensor = self.net(**with_mask(inputs)).logits
        return logits

    def _outputs_of(self, net: Any, x: Tensor) -> Tensor:
        def run(rows: list[Tensor]) -> list[Tensor]:
            logits = net(**self._padded([row[:, 0] for row in rows])).logits
            return [own[: len(row)][row[:, 1] > 0] for own, row in zip(logits, rows, strict=True)]

        windows = [torch.split(row, self.limit) for row in _rows(x)]
        found = iter(self._in_groups(run, [each for own in windows for each in own], self.may_pad))
        return pad_sequence(
            [torch.cat([next(found) for _ in own]) for own in windows], True, math.nan
        )


def load(transformers: Any, name: ModelName, schema: Schema, outputs: int) -> Transformer:
    if schema.tag_names:
        words, config = word_tokenizer(str(name)), name.loaded_by(transformers.AutoConfig)
        net, head = with_head(transformers, Tagger, name, outputs, USUAL_CONVENTIONS)
        tagger = Tagger(_checked(net, schema), head, words.tokenizer, words.limit)
        tagger.renew_head([config.id2label[i] for i in sorted(config.id2label)], schema, outputs)
        tagger.try_padding(schema)
        return tagger
    language = language_tokenizer(str(name))
    kind = EncoderDecoder if language.is_seq2seq else LanguageModel
    net = _checked(loaded(transformers, kind, name)[0], schema)
    net.generation_config = _greedy(transformers, net, language)
    model = kind(net, [], language.tokenizer, language.limit)
    model.answers = bool(schema.target_names)
    model.opening = language.opening if model.answers else ""
    if not language.is_seq2seq:
        model.try_sharing(transformers, schema)
    return model


def _checked(net: Any, schema: Schema) -> Any:
    known = getattr(net.config.get_text_config(), "vocab_size", math.inf)
    if schema.vocabulary > known:
        raise FedmooError(f"knows {known:,} tokens, but its tokenizer has {schema.vocabulary:,}")
    return net


def _greedy(transformers: Any, net: Any, language: LanguageTokenizer) -> Any:
    """In place of the model's own, which may sample or penalise, as the scores do not."""
    tokenizer, start = language.tokenizer, None
    if language.is_seq2seq:
        configs = (net.generation_config, net.config)
        starts = [getattr(each, "decoder_start_token_id", None) for each in configs]
        starts += [tokenizer.bos_token_id, tokenizer.pad_token_id]
        start = next(each for each in starts if each is not None)
    return transformers.GenerationConfig(
        do_sample=False,
        max_new_tokens=NEW_TOKENS,
        eos_token_id=sorted({language.end, tokenizer.eos_token_id}),
        pad_token_id=tokenizer.pad_token_id,
        decoder_start_token_id=start,
    )
