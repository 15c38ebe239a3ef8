"""Image models of timm."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedmoo_app.data.extras import import_extra
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.records.schema import Schema
from fedmoo_app.tasks.pretrained.base import Pretrained
from fedmoo_app.tasks.pretrained.images import ImageSteps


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


def load(timm: Any, name: ModelName, schema: Schema, outputs: int) -> Pretrained:
    prefix = "local-dir:" if name.folder else "hf-hub:" if "/" in name.name else ""
    source = prefix + name.source.removeprefix("hf-hub:").removeprefix("hf_hub:")
    net = timm.create_model(source, pretrained=True, num_classes=outputs)
    config = timm.data.resolve_data_config(model=net)
    _, height, width = config["input_size"]
    larger = math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"])
    steps = ImageSteps(
        larger if config["crop_mode"] == "squash" or height != width else larger[0],
        (height, width),
        "bilinear" if config["interpolation"] == "bilinear" else "bicubic",
        tuple(config["mean"]),
        tuple(config["std"]),
    )
    model = TimmImages(net, steps.suited_to(schema))
    if net.pretrained_cfg.get("num_classes") == outputs:
        model.renew_head(net.pretrained_cfg.get("label_names") or (), schema, outputs)
    return model
