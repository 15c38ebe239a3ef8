"""Text and image models of transformers. No code of a model's repository is ever run."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.extras import import_extra
from fedmoo_app.data.model_names import ModelName, quiet_transformers
from fedmoo_app.data.text import tokenizer_of
from fedmoo_app.records.schema import ID_KINDS, Schema
from fedmoo_app.tasks.pretrained.base import Pretrained
from fedmoo_app.tasks.pretrained.images import ImageSteps

_POOLING = "1_Pooling/config.json"
_BILINEAR = 2
# One more pass takes about as long as this many tokens would in a model of width 1.
_PASS_COST = 2**23


class _Transformer(Pretrained):
    """`processor` is the tokenizer or the image processor, where one is used."""

    auto_class = ""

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
        if self.processor is not None:
            self.processor.save_pretrained(folder)
        return f"model = transformers.{self.auto_class}.from_pretrained(folder)"


class Images(_Transformer):
    auto_class = "AutoModelForImageClassification"
    steps: ImageSteps | None = None

    def reading(self) -> object:
        return self.steps

    def outputs(self, x: Tensor) -> Tensor:
        logits: Tensor = self.net(pixel_values=self.steps(x) if self.steps else x).logits
        return logits


class Texts(_Transformer):
    auto_class = "AutoModelForSequenceClassification"
    # Among token ids that the user made, the one that pads. Ids below 0 always do.
    padding = -1

    def outputs(self, x: Tensor) -> Tensor:
        logits: Tensor = self.net(**self._arguments(x)).logits
        return logits

    def reading(self) -> object:
        return self.processor is not None and sorted(self.processor.get_vocab().items())

    def cheaper_apart(self, x: Tensor) -> list[Tensor]:
        """Texts of like length need less padding."""
        is_real = (x >= 0) & (x != self.padding)
        lengths, order = (is_real * torch.arange(1, x.shape[1] + 1)).amax(dim=1).sort(stable=True)
        width = getattr(self.net.config, "hidden_size", 1)
        return list(order.split_with_sizes(_cheapest_cuts(lengths.tolist(), _PASS_COST / width**2)))

    def token_picks(self) -> list[Callable[[Tensor, Tensor], Tensor]]:
        def last(hidden: Tensor, ids: Tensor) -> Tensor:
            is_real = (ids[0] >= 0) & (ids[0] != self.net.config.pad_token_id)
            place = int((torch.arange(len(is_real), device=ids.device) * is_real).argmax())
            return hidden[:, place : place + 1]

        return [lambda hidden, _: hidden[:, :1], last]

    def _arguments(self, ids: Tensor) -> dict[str, Tensor]:
        """Cut to the batch's longest text, since time grows with the length."""
        mask = (ids >= 0) & (ids != self.padding)
        mask[:, 0] |= ~mask.any(dim=1)
        length = int(mask.any(dim=0).nonzero().max()) + 1
        config = self.net.config
        ids = ids.where(ids >= 0, config.pad_token_id)
        if getattr(config, "is_encoder_decoder", False):
            # Their heads read the end mark, and insist on one a text.
            ends = (torch.arange(ids.shape[1], device=ids.device) * mask).argmax(
                dim=1, keepdim=True
            )
            ids = ids.where(ids != config.eos_token_id, config.pad_token_id)
            ids = ids.scatter(1, ends, config.eos_token_id)
        return {"input_ids": ids[:, :length], "attention_mask": mask[:, :length].long()}


class Sentences(Texts):
    """A sentence encoder, pooled as it was trained to be, under one linear layer."""

    auto_class = "AutoModel"

    def __init__(self, net: Any, processor: Any, outputs: int, takes_mean: bool) -> None:
        super().__init__(net, ["classifier"], processor)
        self.classifier, self.takes_mean = nn.Linear(net.config.hidden_size, outputs), takes_mean
        nn.init.zeros_(self.classifier.bias)
        nn.init.normal_(self.classifier.weight, std=0.02)
        if getattr(net, "pooler", None) is not None:
            net.pooler.requires_grad_(False)

    def reading(self) -> object:
        return super().reading(), self.takes_mean

    def outputs(self, x: Tensor) -> Tensor:
        arguments = self._arguments(x)
        hidden, mask = self.net(**arguments).last_hidden_state, arguments["attention_mask"]
        mean = (hidden * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)
        logits: Tensor = self.classifier(mean if self.takes_mean else hidden[:, 0])
        return logits

    def save(self, folder: Path, labels: Sequence[str], problem: str) -> str:
        """No class of transformers pools this way, so the head has a file of its own."""
        loading = super().save(folder, labels, problem)
        save_file(self.classifier.state_dict(), folder / "head.safetensors")
        (folder / _POOLING).parent.mkdir()
        modes = {
            "pooling_mode_mean_tokens": self.takes_mean,
            "pooling_mode_cls_token": not self.takes_mean,
            "word_embedding_dimension": self.classifier.in_features,
        }
        (folder / _POOLING).write_text(json.dumps(modes), encoding="utf-8")
        pooled = "the mean over each text's tokens" if self.takes_mean else "the first token"
        return (
            f'{loading}\nhead = safetensors.torch.load_file(f"{{folder}}/head.safetensors")\n'
            f'# outputs = pooled @ head["weight"].T + head["bias"], where pooled is {pooled}\n'
            "# of last_hidden_state"
        )


def _cheapest_cuts(lengths: list[int], per_pass: float) -> list[int]:
    """The sizes of consecutive groups of rising `lengths`, each padded to its longest."""
    savings = [(lengths[-1] - length) * count for count, length in enumerate(lengths, start=1)]
    if max(savings) <= per_pass:
        return [len(lengths)]
    cut = savings.index(max(savings)) + 1
    return _cheapest_cuts(lengths[:cut], per_pass) + _cheapest_cuts(lengths[cut:], per_pass)


def load(transformers: Any, name: ModelName, schema: Schema, outputs: int) -> Pretrained:
    config = transformers.AutoConfig.from_pretrained(name.source, trust_remote_code=False)
    kind, labels = schema.input_kind, [config.id2label[i] for i in sorted(config.id2label)]
    if not hasattr(config, "vocab_size"):
        if kind not in ("image", "raw"):
            raise FedmooError(f"takes images, but the inputs are {kind}, {schema.input_shape}")
        processor = None if kind == "raw" else _image_processor(transformers, name)
        images = Images(*_with_head(transformers, Images, name, outputs), processor)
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
    if (pooling := _pooling(name)) is None:
        model = Texts(*_with_head(transformers, Texts, name, outputs), tokenizer)
        model.renew_head(labels, schema, outputs)
    else:
        net = _loaded(transformers, Sentences, name)[0]
        is_first = pooling.get("pooling_mode_cls_token") or pooling.get("pooling_mode") == "cls"
        model = Sentences(net, tokenizer, outputs, not is_first)
    config = model.net.config
    if schema.vocabulary > config.vocab_size:
        raise FedmooError(f"knows {config.vocab_size:,} tokens, not {schema.vocabulary:,}")
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = _spare_token(config, tokenizer)
    elif kind == "tokens":
        model.padding = config.pad_token_id
    return model


def _spare_token(config: Any, tokenizer: Any) -> int:
    """To pad with. A decoder's head reads the last token that is not this one."""
    ending = [] if tokenizer is None else tokenizer("a")["input_ids"][-1:]
    marks = (getattr(config, f"{name}_token_id", None) for name in ("eos", "bos"))
    return next((mark for mark in marks if isinstance(mark, int) and mark not in ending), 0)


def _loaded(
    transformers: Any, kind: type[_Transformer], name: ModelName, **options: Any
) -> tuple[Any, list[str]]:
    """With the layers of its body that the checkpoint lacks, which may only be a pooler."""
    net, info = getattr(transformers, kind.auto_class).from_pretrained(
        name.source,
        dtype=torch.float32,
        trust_remote_code=False,
        # Those would be fetched from the hub.
        use_kernels=False,
        output_loading_info=True,
        **options,
    )
    prefix = "" if net.base_model is net else f"{net.base_model_prefix}."
    new = [*info["missing_keys"], *(each[0] for each in info["mismatched_keys"])]
    absent = sorted(key for key in new if key.startswith(prefix))
    if lacking := [key for key in absent if not key.startswith(f"{prefix}pooler.")]:
        raise FedmooError(f"its weights lack, or have another shape for, {listed(lacking, 3)}")
    return net, [f"{prefix}pooler"] if absent else []


def _with_head(
    transformers: Any, kind: type[_Transformer], name: ModelName, outputs: int
) -> tuple[Any, list[str]]:
    net, new = _loaded(transformers, kind, name, num_labels=outputs, ignore_mismatched_sizes=True)
    for child, layer in net.named_children():
        if layer is not net.base_model and list(layer.parameters()):
            new.append(child)
    return net, [f"net.{layer}" for layer in new]


def _pooling(name: ModelName) -> dict[str, Any] | None:
    """What a model of sentence-transformers says of it."""
    hub = import_extra("pretrained", "huggingface_hub")
    if name.folder:
        file = name.folder / _POOLING
    else:
        try:
            file = Path(hub.hf_hub_download(name.name, _POOLING))
        except hub.errors.EntryNotFoundError:
            return None
    pooling: dict[str, Any] | None = json.loads(file.read_bytes()) if file.exists() else None
    return pooling


def _image_processor(transformers: Any, name: ModelName) -> Any:
    if name.folder and not list(name.folder.glob("*processor_config.json")):
        raise FedmooError("has no image processor; save one into its folder, or set input-kind=raw")
    return transformers.AutoImageProcessor.from_pretrained(name.source, trust_remote_code=False)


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
