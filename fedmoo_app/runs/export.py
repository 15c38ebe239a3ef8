"""A saved model in a form that plain timm, transformers, peft or torch loads."""

import copy
import json
import os
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import writing
from fedmoo_app.base.locations import expanded
from fedmoo_app.data.extras import import_extra
from fedmoo_app.data.preprocessing import PathLike
from fedmoo_app.records.run_folder import MODEL
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.pretrained.base import Pretrained, is_within
from fedmoo_app.tasks.regression import Regression
from fedmoo_app.tasks.trainable import merge_adapters

_PROBLEMS = {
    "class": "single_label_classification",
    "flag": "multi_label_classification",
    "real": "regression",
}
_PLAIN = """\
model = ...  # built as the run built it
model.load_state_dict(safetensors.torch.load_file(f"{folder}/model.safetensors"))
# It takes (x - mean) / std, with the values of schema.json for each channel or feature.
# A table's gap is the mean, with 1 in its feature "COLUMN=(missing)" if there is one."""
_ADAPTER = """\
# The adapters are merged into that model. Or, with `base` as published and a head of this size:
model = peft.PeftModel.from_pretrained(base, f"{folder}/adapter")"""
_THRESHOLD = """\
# Do not take the likelier class: the run chose another threshold, which schema.json has.
# Predict the second class where its logit less the first's, or a single logit, is above {!r}."""


def export(module: nn.Module, task: Task, folder: PathLike, has_published_base: bool) -> Path:
    """The folder appears whole or not at all. Adapters alone suit only the published base."""
    target = expanded(os.fspath(folder)).absolute()
    with writing(target):
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise FedmooError(
                f"{target} exists and is not an empty folder; nothing is overwritten."
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            draft = Path(scratch, "export")
            draft.mkdir()
            _write(module, task, draft, has_published_base)
            draft.replace(target)
    return target


def _write(module: nn.Module, task: Task, folder: Path, has_published_base: bool) -> None:
    is_adapted = any(hasattr(layer, "lora_A") for layer in module.modules())
    if is_adapted or isinstance(module, Pretrained):
        module = copy.deepcopy(module).cpu()
    schema, lines = task.schema, []
    is_scaled = isinstance(task, Regression)
    if isinstance(module, Pretrained):
        if isinstance(task, Regression):
            is_scaled = not _folded_in(module, task)
        if is_adapted and has_published_base:
            _save_adapter(module, folder / "adapter")
            lines.append(_ADAPTER)
        merge_adapters(module)
        names = schema.class_names or schema.target_names
        labels = names if len(names) == task.outputs else list(map(str, range(task.outputs)))
        lines.insert(0, module.save(folder, labels, _PROBLEMS.get(schema.target_kind, "")))
    else:
        merge_adapters(module)
        state = module.state_dict().items()
        save_file({name: each.cpu().contiguous().clone() for name, each in state}, folder / MODEL)
        lines.append(_PLAIN)
    described = {"format": 1, **schema.schema_fields()}
    if is_scaled and isinstance(task, Regression):
        described |= {"shift": task.scaling[0].tolist(), "scale": task.scaling[1].tolist()}
        lines.append("# The targets are shift + scale * outputs, with the values of schema.json.")
    described |= task.decision_fields(with_log_odds=True)
    if task.decision and task.decision.log_odds:
        lines.append(_THRESHOLD.format(task.decision.margin))
    (folder / "schema.json").write_text(json.dumps(described, indent=1), encoding="utf-8")
    code = "\n".join(lines)
    readme = f"A model trained with fedmoo. With this as `folder`:\n\n```python\n{code}\n```\n"
    (folder / "README.md").write_text(readme, encoding="utf-8")


@torch.no_grad()
def _folded_in(module: Pretrained, task: Regression) -> bool:
    """So that it answers in the targets' own units. A head without a bias cannot."""
    layers = module.output_layers(task.outputs)
    if not layers or any(layer.bias is None for layer in layers):
        return False
    shift, scale = (each.float() for each in task.scaling)
    for layer in layers:
        layer.weight.mul_(scale.view(-1, *[1] * (layer.weight.ndim - 1)))
        layer.bias.mul_(scale).add_(shift)
    return True


def _save_adapter(module: Pretrained, folder: Path) -> None:
    peft, net = import_extra("pretrained", "peft"), module.net
    head = [name.removeprefix("net.") for name in module.head if name.startswith("net.")]
    tensors = peft.get_peft_model_state_dict(net, save_embedding_layers=False)
    tensors |= {name: each for name, each in net.state_dict().items() if is_within(name, head)}
    config = copy.deepcopy(net.peft_config["default"])
    config.modules_to_save, config.inference_mode = head or None, True
    config.base_model_name_or_path = getattr(net, "name_or_path", None)
    config.save_pretrained(folder)
    named = {f"base_model.model.{name}": each.contiguous() for name, each in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})
