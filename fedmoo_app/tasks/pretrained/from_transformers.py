"""Text and image models of transformers. No code of a model's repository is ever run."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.model_names import ModelName, quiet_transformers
from fedmoo_app.data.text import NO_TOKEN, takes_images, takes_text, token_ids, tokenizer_of
from fedmoo_app.records.conventions import Conventions
from fedmoo_app.records.schema import ID_KINDS, Schema
from fedmoo_app.tasks.networks.calling import trying
from fedmoo_app.tasks.pretrained.base import PaddedSample, Pretrained, is_within, padded_length
from fedmoo_app.tasks.pretrained.images import ImageSteps, made_up_images
from fedmoo_app.tasks.pretrained.pooling import pooled, pooling_of, save_pooling

_HEAD = "head.safetensors"
# The head of a model that names no body, such as CLIP.
_CLASSIFIER = ["classifier"]
_BILINEAR = 2
_MARKS = ("pad", "eos", "bos")
# Of the largest output: what another order of summing may change.
ROUNDING = 1e-4
# One more pass takes about as long as this many tokens would in a model of width 1.
_PASS_COST = 2**23


class Transformer(Pretrained):
    """`processor` is the tokenizer or the image processor, where one is used."""

    auto_class = ""
    # Whether its checkpoint must have a head too.
    keeps_own_head = False

    def __init__(self, net: Any, head: list[str], processor: Any) -> None:
        super().__init__(net, head)
        self.processor = processor

    def save(self, folder: Path, labels: Sequence[str], problem: str) -> str:
        config = self.net.config
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: number for number, label in enumerate(labels)}
        config.problem_type = problem or None
        with quiet_transformers():
            self.net.save_pretrained(folder)
        return f"model = transformers.{self.auto_class}.from_pretrained(folder)"

    def reloaded(self, folder: Path) -> Any:
        with quiet_transformers() as transformers:
            return loaded(transformers, type(self), ModelName("hf", str(folder)))[0]


class Images(Transformer):
    auto_class = "AutoModelForImageClassification"
    steps: ImageSteps | None = None

    def reading(self) -> object:
        return self.steps

    def outputs(self, x: Tensor) -> Tensor:
        logits: Tensor = self.net(pixel_values=self.steps(x) if self.steps else x).logits
        return logits

    def save(self, folder: Path, labels: Sequence[str], problem: str) -> str:
        if self.processor is not None:
            self.processor.save_pretrained(folder)
        return super().save(folder, labels, problem)

    def compared(self, net: Any, folder: Path, schema: Schema) -> Iterator[tuple[Tensor, Tensor]]:
        x, steps = made_up_images(schema), None
        if self.steps:
            with quiet_transformers() as transformers:
                steps = _image_steps(_image_processor(transformers, ModelName("hf", str(folder))))
        for some in (x, x[:1]):
            yield some, net(pixel_values=steps(some) if steps else some).logits


class Texts(Transformer):
    """Its samples are rows of token ids, padded at the end."""

    auto_class = "AutoModelForSequenceClassification"
    # Among token ids that the user made, the one that pads. Ids below 0 always do.
    padding = -1
    # Where padding leaves the answers alone. With None, only texts of one length share a pass.
    side: Literal["right", "left"] | None = "right"
    # The fewest tokens that it takes, where it pools them along the text.
    shortest = 1
    # The name of the base, whose tokenizer the run used.
    name = ""
    # Whether its samples are pairs of texts, and whether it is told where the second begins.
    is_pair = takes_segments = False
    # The end marks in a pair.
    ends = 0

    @property
    def text_config(self) -> Any:
        """A model of several modalities has it within its own."""
        return self.net.config.get_text_config()

    def outputs(self, x: Tensor) -> Tensor:
        if self.side:
            return self._answers(self.net, self._arguments(x))
        lengths = self._lengths(x)
        groups = [(lengths == length).nonzero()[:, 0] for length in set(lengths.tolist())]
        parts = [self._answers(self.net, self._arguments(x[rows])) for rows in groups]
        return torch.cat(parts)[torch.cat(groups).argsort()]

    def reading(self) -> object:
        return self.processor is not None and sorted(self.processor.get_vocab().items())

    def cheaper_apart(self, x: Tensor) -> list[Tensor]:
        """Texts of like length need less padding."""
        lengths, order = self._lengths(x).sort(stable=True)
        width = getattr(self.text_config, "hidden_size", 1)
        return list(order.split_with_sizes(cheapest_cuts(lengths.tolist(), width)))

    def padded_alone(self, x: Tensor) -> PaddedSample | None:
        return PaddedSample(without_full_mask(self._arguments(x, pads=bool(self.side))))

    def padded_outputs(self, inputs: dict[str, Tensor]) -> Tensor:
        return self._answers(self.net, with_mask(inputs))

    def token_picks(self) -> list[Callable[[Tensor, Tensor], Tensor]]:
        def last(hidden: Tensor, ids: Tensor) -> Tensor:
            is_real = (ids[0] >= 0) & (ids[0] != self.text_config.pad_token_id)
            place = int((torch.arange(len(is_real), device=ids.device) * is_real).argmax())
            return hidden[:, place : place + 1]

        # A head that needs its padding on the left reads the last place, whatever is there.
        ends = (lambda hidden, _: hidden[:, -1:]) if self.side == "left" else last
        return [lambda hidden, _: hidden[:, :1], ends]

    @torch.no_grad()
    def choose_side(self, schema: Schema) -> None:
        """By trial: XLNet reads the last place, and FNet and others mix padding into the text."""
        x = self._made_up_ids(schema)
        with trying(self):
            for length in range(3, x.shape[1] + 1):
                with contextlib.suppress(RuntimeError, IndexError, ValueError):
                    self.outputs(x[:1, :length])
                    self.shortest = length if length > 3 else 1
                    break
            self.side = None
            # A model that fails here is refused by the run's own trial, with the cause.
            with contextlib.suppress(Exception):
                alone = self.outputs(x)
                for self.side in ("right", "left"):
                    if (self.outputs(x) - alone).abs().max() <= ROUNDING * alone.abs().max():
                        return
        self.side = None

    def save(self, folder: Path, labels: Sequence[str], problem: str) -> str:
        if self.processor is not None:
            self._save_tokenizer(folder)
        lines = [super().save(folder, labels, problem)]
        if self.processor is not None:
            padding = "second_texts, " * self.is_pair + "padding=True, " * bool(self.side)
            lines += [
                "tokenizer = transformers.AutoTokenizer.from_pretrained(folder)",
                f'inputs = tokenizer(texts, {padding}truncation=True, return_tensors="pt")',
            ]
        elif self.side:
            pad = self.text_config.pad_token_id
            lines.append(f"# Pad the ids on the {self.side} with {pad}, and give attention_mask.")
        if not self.side:
            lines.append("# Pass one text at a time, as padding changes this model's answers.")
        return "\n".join(lines)

    def compared(self, net: Any, folder: Path, schema: Schema) -> Iterator[tuple[Tensor, Tensor]]:
        if self.processor is None:
            x = self._made_up_ids(schema)
            for some in (*x[:, None], *[x] * bool(self.side)):
                yield some, self._answers(net, self._arguments(some), folder)
            return
        with quiet_transformers() as transformers:
            tokenizer = ModelName("hf", str(folder)).loaded_by(transformers.AutoTokenizer)
        # The longest is cut off, as the run would cut it.
        words = self.processor.decode(self._ordinary_ids(schema, 8)).split() or ["a"]
        counts = (self.shortest + 1, self.shortest + 6, schema.input_shape[0] + 1)
        texts = [" ".join((words * count)[:count]) for count in counts]
        batches = [[text] for text in texts] + [texts] * (tokenizer.pad_token is not None)
        for some in batches:
            seconds = some[::-1] * self.is_pair
            inputs = tokenizer(
                some, seconds or None, padding=len(some) > 1, truncation=True, return_tensors="pt"
            )
            x = torch.from_numpy(token_ids(some, self.name, [], seconds)).long()
            yield x, self._answers(net, dict(inputs), folder)

    def _answers(self, net: Any, inputs: dict[str, Tensor], folder: Path | None = None) -> Tensor:
        """`folder` is the export that `net` is from."""
        logits: Tensor = net(**inputs).logits
        return logits

    def _lengths(self, ids: Tensor) -> Tensor:
        """Up to the last token that is no padding."""
        is_real = (ids >= 0) & (ids != self.padding)
        return (is_real * torch.arange(1, ids.shape[1] + 1, device=ids.device)).amax(dim=1)

    def _arguments(self, ids: Tensor, pads: bool = False) -> dict[str, Tensor]:
        """Cut to the batch's longest text, since time grows with the length."""
        mask = (ids >= 0) & (ids != self.padding)
        mask[:, 0] |= ~mask.any(dim=1)
        places, config = torch.arange(ids.shape[1], device=ids.device), self.text_config
        ends = (places * mask).argmax(dim=1, keepdim=True)
        length = max(int(ends.max()) + 1, self.shortest)
        length = padded_length(length, ids.shape[1]) if pads else length
        ids = ids.where(ids >= 0, config.pad_token_id)
        if getattr(config, "is_encoder_decoder", False):
            # Their heads read the end mark, and insist on one a text.
            is_end = ids == config.eos_token_id
            # Each pair has the same number of them between its texts.
            kept = is_end.cumsum(dim=1) < (self.ends if self.is_pair else 0)
            ids = ids.where(~is_end | kept, config.pad_token_id)
            ids = ids.scatter(1, ends, config.eos_token_id)
        ids, mask = ids[:, :length], mask[:, :length]
        if self.side == "left":
            sources = (places[:length] + ends + 1) % length
            ids, mask = ids.gather(1, sources), mask.gather(1, sources)
        segments = {"token_type_ids": self._segments(ids) * mask} if self.takes_segments else {}
        return {"input_ids": ids, "attention_mask": mask.long(), **segments}

    def take_pairs(self) -> None:
        """BERT's kind has an embedding for the second text, which begins after a separator."""
        self.is_pair, pair = True, self.processor("a", "a", return_token_type_ids=True)
        self.ends = pair["input_ids"].count(getattr(self.text_config, "eos_token_id", None))
        if getattr(self.text_config, "type_vocab_size", 0) > 1 and self.processor.sep_token:
            derived = self._segments(torch.tensor([pair["input_ids"]]))
            self.takes_segments = derived.tolist() == [pair["token_type_ids"]]

    def _segments(self, ids: Tensor) -> Tensor:
        is_separator = (ids == self.processor.sep_token_id).long()
        segments: Tensor = (is_separator.cumsum(dim=1) - is_separator).clamp(max=1)
        return segments

    def _ordinary_ids(self, schema: Schema, count: int) -> list[int]:
        """Spread over the vocabulary, without the marks that a model treats apart."""
        marks = [getattr(self.text_config, f"{name}_token_id", None) for name in _MARKS]
        marks += [] if self.processor is None else self.processor.all_special_ids
        drawn = torch.randint(
            max(1, schema.vocabulary), (8 * count,), generator=torch.Generator().manual_seed(0)
        )
        return ([each for each in drawn.tolist() if each not in marks] * count or [0] * count)[
            :count
        ]

    def _made_up_ids(self, schema: Schema) -> Tensor:
        """Texts of odd and even lengths, the longest first."""
        width = min(schema.input_shape[0], 16)
        lengths = torch.tensor([[width], [3], [6], [width // 2 + 1]])
        ids = torch.tensor(self._ordinary_ids(schema, 4 * width)).view(4, width)
        return ids.where(torch.arange(width) < lengths, NO_TOKEN)

    def _save_tokenizer(self, folder: Path) -> None:
        """Set to give the model what the run gave it, which a base's own often does not."""
        tokenizer, config = self.processor, self.text_config
        pad = config.pad_token_id
        if not self.side:
            # A padded batch then fails, where it would be answered wrongly.
            tokenizer.pad_token = None
        elif tokenizer.pad_token_id is None or pad in tokenizer.all_special_ids:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad)
        else:
            # As a padding token, an ordinary word would be split off from the words around it.
            config.pad_token_id = tokenizer.pad_token_id
        settings = {
            "padding_side": self.side or "right",
            "model_max_length": tokenizer_of(self.name)[1],
            "model_input_names": ["input_ids", "attention_mask"]
            + ["token_type_ids"] * self.takes_segments,
            "pad_token": tokenizer.pad_token,
        }
        for key, value in settings.items():
            setattr(tokenizer, key, value)
        tokenizer.init_kwargs |= settings
        tokenizer.save_pretrained(folder)


class Sentences(Texts):
    """A sentence encoder, pooled as it was trained to be, under one linear layer."""

    auto_class = "AutoModel"

    def __init__(self, net: Any, processor: Any, outputs: int, modes: tuple[str, ...]) -> None:
        super().__init__(net, ["classifier"], processor)
        self.modes = modes
        self.classifier = nn.Linear(len(modes) * self.text_config.hidden_size, outputs)
        nn.init.zeros_(self.classifier.bias)
        nn.init.normal_(self.classifier.weight, std=0.02)
        if getattr(net, "pooler", None) is not None:
            net.pooler.requires_grad_(False)

    def reading(self) -> object:
        # Saved models' digests have the two usual modes in this form.
        usual: dict[tuple[str, ...], bool] = {("mean",): True, ("cls",): False}
        return super().reading(), usual.get(self.modes, self.modes)

    def save(self, folder: Path, labels: Sequence[str], problem: str) -> str:
        """No class of transformers pools this way, so the head has a file of its own."""
        loading = super().save(folder, labels, problem)
        save_file(self.classifier.state_dict(), folder / _HEAD)
        words = save_pooling(folder, self.modes, self.text_config.hidden_size)
        return (
            f'{loading}\nhead = safetensors.torch.load_file(f"{{folder}}/{_HEAD}")\n'
            '# outputs = pooled @ head["weight"].T + head["bias"]. Of last_hidden_state without '
            f"its padding,\n# pooled is {words}."
        )

    def _answers(self, net: Any, inputs: dict[str, Tensor], folder: Path | None = None) -> Tensor:
        vectors = pooled(net(**inputs).last_hidden_state, inputs["attention_mask"], self.modes)
        if folder:
            return nn.functional.linear(vectors, **load_file(folder / _HEAD))
        logits: Tensor = self.classifier(vectors)
        return logits


def without_full_mask(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Transformers branches on whether a mask is all ones, which it cannot do under `vmap`."""
    return {name: x for name, x in inputs.items() if name != "attention_mask" or not x.all()}


def with_mask(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    ids = inputs["input_ids"]
    return {"attention_mask": torch.ones(ids.shape, dtype=ids.dtype, device=ids.device)} | inputs


def cheapest_cuts(lengths: list[int], width: float) -> list[int]:
    """The sizes of consecutive groups of rising `lengths`, each padded to its longest."""
    savings = [(lengths[-1] - length) * count for count, length in enumerate(lengths, start=1)]
    if max(savings) <= _PASS_COST / width**2:
        return [len(lengths)]
    cut = savings.index(max(savings)) + 1
    return cheapest_cuts(lengths[:cut], width) + cheapest_cuts(lengths[cut:], width)


def load(
    transformers: Any,
    name: ModelName,
    schema: Schema,
    outputs: int,
    conventions: Conventions,
    may_pool: bool,
) -> Pretrained:
    config = name.loaded_by(transformers.AutoConfig)
    kind, labels = schema.input_kind, [config.id2label[i] for i in sorted(config.id2label)]
    has_pictures = kind not in ID_KINDS and takes_images(transformers, config)
    if has_pictures or not takes_text(transformers, config):
        if kind not in ("image", "raw"):
            raise FedmooError(f"takes images, but the inputs are {kind}, {schema.input_shape}")
        processor = None if kind == "raw" else _image_processor(transformers, name)
        images = Images(*with_head(transformers, Images, name, outputs, conventions), processor)
        images.steps = processor and _checked(_image_steps(processor), processor).suited_to(schema)
        images.renew_head(labels, schema, outputs)
        return images
    if kind not in ID_KINDS or len(schema.input_shape) != 1:
        raise FedmooError(
            f"takes text, but the inputs are {kind}, {schema.input_shape}. Set text-column, or "
            "input-kind=tokens for rows of its token ids"
        )
    tokenizer = tokenizer_of(str(name))[0] if kind == "text" else None
    model: Texts
    if modes := may_pool and pooling_of(name, conventions.first_or_mean_pooling):
        model = Sentences(loaded(transformers, Sentences, name)[0], tokenizer, outputs, modes)
    else:
        model = Texts(*with_head(transformers, Texts, name, outputs, conventions), tokenizer)
        model.renew_head(labels, schema, outputs)
    model.name, config = str(name), model.text_config
    # CANINE takes any character.
    known = getattr(config, "vocab_size", math.inf)
    if schema.vocabulary > known:
        raise FedmooError(f"knows {known:,} tokens, not {schema.vocabulary:,}")
    if getattr(config, "pad_token_id", None) is None or not 0 <= config.pad_token_id < known:
        config.pad_token_id = _spare_token(config, tokenizer, conventions)
    elif kind == "tokens":
        model.padding = config.pad_token_id
    if schema.is_pair:
        model.take_pairs()
    if not conventions.plain_padding:
        model.choose_side(schema)
    return model


def _spare_token(config: Any, tokenizer: Any, conventions: Conventions) -> int:
    """To pad with. A decoder's head reads the last token that is not this one."""
    ending = [] if tokenizer is None else tokenizer("a")["input_ids"][-1:]
    marks = [getattr(config, f"{name}_token_id", None) for name in ("eos", "bos")]
    if tokenizer is not None and not conventions.plain_padding:
        special = [each for each in tokenizer.all_special_ids if each != tokenizer.unk_token_id]
        marks = [tokenizer.pad_token_id, *marks, *special]
    return next((mark for mark in marks if isinstance(mark, int) and mark not in ending), 0)


def loaded(
    transformers: Any, kind: type[Transformer], name: ModelName, **options: Any
) -> tuple[Any, list[str]]:
    """With the layers of its body that the checkpoint lacks, which may only be a pooler."""
    net, info = name.loaded_by(
        getattr(transformers, kind.auto_class),
        dtype=torch.float32,
        # Those would be fetched from the hub.
        use_kernels=False,
        output_loading_info=True,
        **options,
    )
    prefix = "" if net.base_model is net or kind.keeps_own_head else f"{net.base_model_prefix}."
    new = [*info["missing_keys"], *(each[0] for each in info["mismatched_keys"])]
    absent = sorted(
        key for key in new if key.startswith(prefix) and not is_within(key, _CLASSIFIER)
    )
    if lacking := [key for key in absent if not key.startswith(f"{prefix}pooler.")]:
        raise FedmooError(f"its weights lack, or have another shape for, {listed(lacking, 3)}")
    return net, [f"{prefix}pooler"] if absent else []


def with_head(
    transformers: Any,
    kind: type[Transformer],
    name: ModelName,
    outputs: int,
    conventions: Conventions,
) -> tuple[Any, list[str]]:
    net, new = loaded(transformers, kind, name, num_labels=outputs, ignore_mismatched_sizes=True)
    has_body = net.base_model is not net or conventions.head_is_all_children
    for child, layer in net.named_children():
        is_head = layer is not net.base_model if has_body else child in _CLASSIFIER
        if is_head and list(layer.parameters()):
            new.append(child)
    return net, [f"net.{layer}" for layer in new]


def _image_processor(transformers: Any, name: ModelName) -> Any:
    if name.folder and not list(name.folder.glob("*processor_config.json")):
        raise FedmooError("has no image processor; save one into its folder, or set input-kind=raw")
    return name.loaded_by(transformers.AutoImageProcessor)


def _image_steps(processor: Any) -> ImageSteps:
    def sides(size: Any) -> Any:
        return size.get("shortest_edge") or (size["height"], size["width"])

    size, crop = sides(processor.size), None
    if getattr(processor, "do_center_crop", False):
        crop = sides(processor.crop_size)
    elif share := getattr(processor, "crop_pct", None):
        # ConvNeXt's processor, which ResNets use too, crops only below 384 pixels.
        size, crop = (int(size / share), (size, size)) if size < 384 else ((size, size), None)
    normalises = getattr(processor, "do_normalize", False)
    return ImageSteps(
        size,
        crop,
        "bilinear" if int(processor.resample) == _BILINEAR else "bicubic",
        tuple(processor.image_mean) if normalises else (0.0,) * 3,
        tuple(processor.image_std) if normalises else (1.0,) * 3,
    )


def _checked(steps: ImageSteps, processor: Any) -> ImageSteps:
    """Some processors do more, such as swapping the channels."""
    ramp = torch.linspace(0, 1, 64).expand(64, 64)
    pixels = (255 * torch.stack([ramp, ramp.T, ramp * ramp.T][: len(steps.mean)])).byte()
    theirs = processor(
        Image.fromarray(pixels.movedim(0, -1).squeeze().numpy()), return_tensors="pt"
    )["pixel_values"]
    ours = steps(pixels[None] / 255)
    if ours.shape != theirs.shape or (ours - theirs).abs().mean() > 0.05 * theirs.std():
        raise FedmooError(
            f"its {type(processor).__name__} does more than resize, crop and standardise. Apply "
            "it yourself, and set input-kind=raw"
        )
    return steps
