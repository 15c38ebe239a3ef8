"""Image models of timm."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedmoo_app.data.extras import import_extra
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.records.schema import Schema
from fedmoo_app.tasks.pretrained.base import Pretrained
from fedmoo_app.tasks.pretrained.images import ImageSteps, made_up_images


class TimmImages(Pretrained):
    def __init__(self, net: Any, steps: ImageSteps | None) -> None:
        classifier = net.get_classifier()
        parts = classifier if isinstance(classifier, tuple) else (classifier,)
        named: list[tuple[str, nn.Module]] = list(net.named_modules())
        super().__init__(net, [f"net.{name}" for name, layer in named if layer in parts])
        self.steps = steps

    def outputs(self, x: Tensor) -> Tensor:
        logits: Tensor = self.net(self.steps(x) if self.steps else x)
        return logits

    def reading(self) -> object:
        return self.steps

    def save(self, folder: Path, labels: Sequence[str], problem: str) -> str:
        config = {"num_classes": len(labels), "label_names": list(labels)}
        models = import_extra("pretrained", "timm.models")
        models.save_for_hf(self.net, str(folder), config, safe_serialization=True)
        return 'model = timm.create_model(f"local-dir:{folder}", pretrained=True)'

    def reloaded(self, folder: Path) -> Any:
        timm = import_extra("pretrained", "timm")
        return timm.create_model(f"local-dir:{folder}", pretrained=True)

    def compared(self, net: Any, folder: Path, schema: Schema) -> Iterator[tuple[Tensor, Tensor]]:
        x = made_up_images(schema)
        for some in (x, x[:1]):
            yield some, net(_steps(net)(some) if self.steps else some)


def load(timm: Any, name: ModelName, schema: Schema, outputs: int) -> Pretrained:
    on_hub = f"{name.hub_id}@{name.revision}" if name.revision else name.hub_id
    overlay = None
    if name.folder:
        source = f"local-dir:{name.folder}"
    elif "/" in name.repository:
        source = f"hf-hub:{on_hub}"
    else:
        source, overlay = name.repository, {"hf_hub_id": on_hub} if name.revision else None
    net = timm.create_model(
        source, pretrained=True, num_classes=outputs, pretrained_cfg_overlay=overlay
    )
    model = TimmImages(net, _steps(net).suited_to(schema))
    if net.pretrained_cfg.get("num_classes") == outputs:
        model.renew_head(net.pretrained_cfg.get("label_names") or (), schema, outputs)
    return model


def _steps(net: Any) -> ImageSteps:
    config = import_extra("pretrained", "timm.data").resolve_data_config(model=net)
    _, height, width = config["input_size"]
    larger = math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"])
    return ImageSteps(
        larger if config["crop_mode"] == "squash" or height != width else larger[0],
        (height, width),
        "bilinear" if config["interpolation"] == "bilinear" else "bicubic",
        tuple(config["mean"]),
        tuple(config["std"]),
    )
