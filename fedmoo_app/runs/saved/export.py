"""A saved model in forms that onnxruntime, XGBoost, timm, transformers, peft or torch load."""

import contextlib
import copy
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, ValuesView
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import jinja2
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fedmoo_app.base.errors import FedmooError, is_out_of_memory
from fedmoo_app.base.files import writing
from fedmoo_app.base.locations import expanded
from fedmoo_app.base.notes import tell_once
from fedmoo_app.base.seeds import global_generators
from fedmoo_app.data import text
from fedmoo_app.data.extras import import_extra
from fedmoo_app.data.prediction.preprocessing import FAR_DEVIATIONS, PathLike
from fedmoo_app.data.readers.cells import DASHES_AND_DOTS, GAPS
from fedmoo_app.data.tables.typed_table import GAP_WORD
from fedmoo_app.records.run_folder import MODEL, XGBOOST_MODEL
from fedmoo_app.report.page import Notice, Page, Table
from fedmoo_app.report.render.markdown import as_markdown
from fedmoo_app.tabular.features import Features
from fedmoo_app.tabular.modules import Linear, Trees, as_xgboost
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.build import TASKS
from fedmoo_app.tasks.networks.blueprint import Blueprint
from fedmoo_app.tasks.networks.calling import NamedTensors, input_dtype, trying
from fedmoo_app.tasks.networks.trainable import (
    drop_adapters,
    has_adapters,
    merge_adapters,
    parse_trainable,
)
from fedmoo_app.tasks.pretrained.base import Pretrained, is_within
from fedmoo_app.tasks.pretrained.from_timm import TimmImages
from fedmoo_app.tasks.pretrained.from_transformers import Texts
from fedmoo_app.tasks.pretrained.token_models import LanguageModel
from fedmoo_app.tasks.regression import Regression
from fedmoo_app.tasks.trial import trial_inputs

if TYPE_CHECKING:
    from fedmoo_app.runs.saved.model import SavedModel

_ONNX = "model.onnx"
_MOST_COLUMNS_LISTED = 50
# Of the largest output.
_TOLERANCE = 1e-3
_PROBLEMS = {
    "class": "single_label_classification",
    "flag": "multi_label_classification",
    "real": "regression",
}
_COLLATED = "It takes batches as the run's dataset collated them; schema.json lists their tensors."
_SCALED = "It takes (x - mean) / std, with the values of schema.json for each channel or feature."
_GAPS = 'A gap is the mean, with 1 in its feature "COLUMN=(missing)" if there is one.'
_ADAPTER = """\
# The adapters are merged into that model. Or, with `base` as published and a head of this size:
model = peft.PeftModel.from_pretrained(base, f"{folder}/adapter")"""
_PADDING = "base.config.get_text_config().pad_token_id = {}  # and use this folder's tokenizer"
_GREEDY = "base.generation_config = transformers.GenerationConfig.from_pretrained(folder)"
_OWN_ADAPTER = "{0}/ has the adapters that the factory added, for peft.PeftModel.from_pretrained."
_NO_ADAPTER = """\
# The adapters are merged into that model. They are not here on their own, because peft would
# answer otherwise with them: it skips an adapter where the model reads the layer's weight."""
_THRESHOLD = (
    "Do not take the likelier class: the run chose another threshold, which schema.json has.",
    "Predict the second class where its logit less the first's, or a single logit, is above {!r}.",
)


def export(model: "SavedModel", folder: PathLike) -> Path:
    """The folder appears whole and checked, or not at all."""
    module, task = model.module, model._task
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
            if any(each.device.type != "cpu" for each in module.parameters()):
                module = copy.deepcopy(module).cpu()
            with trying(module), torch.no_grad():
                if isinstance(module, Pretrained):
                    is_published = model.has_published_base
                    lines, is_folded = _write_pretrained(module, task, draft, is_published)
                elif isinstance(module, Trees | Linear):
                    lines, is_folded = [], False
                    if isinstance(module, Trees):
                        content = as_xgboost(module, Features(task.schema))
                        (draft / XGBOOST_MODEL).write_bytes(content)
                else:
                    lines, is_folded = _write_plain(module, task, draft, model.blueprint), False
                takes_onnx = isinstance(module, TimmImages) or not isinstance(module, Pretrained)
                note = _write_onnx(replace(model, module=module), draft) if takes_onnx else None
            _describe(model, draft, lines, is_folded, note)
            draft.replace(target)
    if note:
        tell_once(f"Note: {note}")
    return target


def _write_onnx(model: "SavedModel", folder: Path) -> str:
    """Returns why it is not there, or "". The other files are of use without it."""
    try:
        # The exporter takes seconds to import.
        from fedmoo_app.runs.saved.onnx_model import write_onnx

        write_onnx(model, folder / _ONNX)
    except Exception as error:
        if is_out_of_memory(error) or (isinstance(error, OSError) and error.errno):
            raise
        for file in folder.glob(f"{_ONNX}*"):
            file.unlink()
        return f"This export has no {_ONNX}, because {_reason(error)}."
    return ""


def _reason(error: BaseException) -> str:
    if isinstance(error, FedmooError):
        return str(error)
    # Torch wraps the cause in pages of advice.
    while error.__cause__:
        error = error.__cause__
    first = str(error).strip().partition("\n")[0]
    return (
        "the model could not be converted into a graph that onnxruntime runs on any batch "
        f"({type(error).__name__}: {first:.200})"
    )


def _write_plain(
    module: nn.Module, task: Task, folder: Path, blueprint: Blueprint | None
) -> list[str]:
    """Returns the README's notes. `blueprint` is what built the module."""
    merged = module
    # Adapters that the factory itself adds are part of the model that it builds again.
    if has_adapters(module) and (not blueprint or parse_trainable(blueprint.trainable).rank):
        merged = copy.deepcopy(module)
        merge_adapters(merged)
    state = merged.state_dict().items()
    save_file({name: each.contiguous().clone() for name, each in state}, folder / MODEL)
    cause = (
        "The model has state outside its state_dict, such as a random tensor that is no buffer. "
        "Register that as a buffer, or make it from a fixed seed, and train again"
    )
    if merged is not module:
        cause += ". Or an adapted layer shares its weight with another; train with trainable=all"
    with _refusing(cause):
        if blueprint:
            # Whoever loads it builds it under another seed.
            merged = replace(blueprint, trainable="all", seed=blueprint.seed + 1).build().eval()
            merged.load_state_dict(load_file(folder / MODEL))
        trials = [trial_inputs(task.schema, draw) for draw in range(2)]
        if trials[0].is_dense:
            x = torch.cat([each.dense for each in trials])
            trials = [NamedTensors.of_dense(x), NamedTensors.of_dense(x[:1])]
        # Merging rounds the weights to their own precision.
        epsilon = max(
            torch.finfo(p.dtype).eps for p in module.parameters() if p.is_floating_point()
        )
        for some in trials:
            try:
                due = _answer(module, task, some)
            except Exception:
                # A model may not take a single sample, as after its own `squeeze()`.
                if some.samples > 1:
                    raise
            else:
                _compare(_answer(merged, task, some), due, max(_TOLERANCE, 16 * epsilon))
    lines = [_COLLATED if task.schema.inputs else _SCALED]
    lines += [_GAPS] if task.schema.feature_names else []
    wrapped = [each for each in module.modules() if type(each).__module__ == "peft.peft_model"]
    for number, each in enumerate(wrapped):
        name = f"adapter-{number}" if number else "adapter"
        cast(Any, each).save_pretrained(folder / name, save_embedding_layers=False)
        lines.append(_OWN_ADAPTER.format(name))
    return lines


def _answer(module: nn.Module, task: Task, x: NamedTensors) -> list[Tensor]:
    """With the same draws each time, for a model that samples even in evaluation mode."""
    with global_generators(0, torch.default_generator):
        return _tensors_in(task.read(x.clone().cast(input_dtype(module, x)).passed_to(module)))


def _tensors_in(outputs: object) -> list[Tensor]:
    parts = outputs.values() if isinstance(outputs, Mapping) else outputs
    if isinstance(parts, tuple | list | ValuesView):
        return [each for part in parts for each in _tensors_in(part)]
    return [outputs] if isinstance(outputs, Tensor) else []


def _write_pretrained(
    module: Pretrained, task: Task, folder: Path, has_published_base: bool
) -> tuple[list[str], bool]:
    """Returns the README's code, and whether it answers in a regression's own units.

    Adapters alone suit only the published base.
    """
    schema, changed = task.schema, copy.deepcopy(module)
    is_folded = isinstance(task, Regression) and _folded_in(changed, task)
    has_adapter_folder = has_adapters(module) and has_published_base
    if has_adapter_folder:
        _save_adapter(changed, folder / "adapter")
    merge_adapters(changed)
    names = schema.class_names or schema.tag_names or schema.target_names
    labels = names if len(names) == task.outputs else list(map(str, range(task.outputs)))
    lines = [changed.save(folder, labels, _PROBLEMS.get(schema.target_kind, ""))]
    config = getattr(changed.net, "config", None)
    del changed

    def check(net: Any) -> None:
        for x, found in module.compared(net.eval(), folder, schema):
            due, rounding = module(x), torch.zeros(())
            if is_folded and isinstance(task, Regression):
                shift, scale = task.scaling
                found, rounding = (found.double() - shift) / scale, 1e-6 * (shift / scale).abs()
            _compare([found], [due], _TOLERANCE, rounding)

    with _refusing("Its library does not load it back as it was. Predict with fedmoo instead"):
        check(module.reloaded(folder))
    if has_adapter_folder:
        try:
            check(_under_peft(module, config, folder / "adapter"))
            # The code that loads a timm model runs as it stands, without a `base`.
            is_timm = isinstance(module, TimmImages)
            lines.append(_ADAPTER.replace("\n", "\n# ") if is_timm else _ADAPTER)
            if isinstance(module, LanguageModel):
                lines.append(_GREEDY)
            if isinstance(module, Texts):
                lines.append(_PADDING.format(config and config.get_text_config().pad_token_id))
        except FedmooError:
            shutil.rmtree(folder / "adapter")
            lines.append(_NO_ADAPTER)
    return lines, is_folded


def _under_peft(module: Pretrained, config: Any, adapter: Path) -> Any:
    """The published base, with the adapter as plain peft loads it."""
    base = copy.deepcopy(module)
    drop_adapters(base)
    if config is not None:
        base.net.config = config
    for name, parameter in base.named_parameters():
        if is_within(name, base.head):
            parameter.zero_()
    return import_extra("pretrained", "peft").PeftModel.from_pretrained(
        base.net, str(adapter), torch_device="cpu"
    )


def _compare(
    found: list[Tensor], due: list[Tensor], tolerance: float, rounding: Tensor | float = 0.0
) -> None:
    for theirs, own in zip(found, due, strict=True):
        if theirs.shape != own.shape:
            raise FedmooError(f"outputs of shape {tuple(theirs.shape)}, not {tuple(own.shape)}")
        theirs, own = theirs.double().nan_to_num(0, 0, 0), own.double().nan_to_num(0, 0, 0)
        errors = (theirs - own).abs()
        if own.numel() and (errors > tolerance * max(0.1, float(own.abs().max())) + rounding).any():
            raise FedmooError(f"outputs that differ by up to {float(errors.max()):.2g}")


@contextlib.contextmanager
def _refusing(cause: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        found = str(error) if isinstance(error, FedmooError) else f"{error!r:.200}"
        raise FedmooError(
            f"Nothing was exported, as the export does not give the run's own answers ({found}). "
            f"{cause}."
        ) from error


def _describe(
    model: "SavedModel", folder: Path, lines: list[str], is_folded: bool, note: str | None
) -> None:
    """`note` is that of `_write_onnx`, or None for a model that only its library loads."""
    task, remarks = model._task, []
    described = {"format": 1, **task.schema.model_dump(include={*task.schema.schema_fields()})}
    if not is_folded and isinstance(task, Regression):
        described |= {"shift": task.scaling[0].tolist(), "scale": task.scaling[1].tolist()}
        remarks.append("The targets are shift + scale * outputs, with the values of schema.json.")
    described |= task.decision_fields(with_log_odds=True)
    if task.decision and task.decision.log_odds:
        remarks += [line.format(task.decision.margin) for line in _THRESHOLD]
    if isinstance(module := model.module, Linear):
        described |= {"weight": module.weight.tolist(), "bias": module.bias.tolist()}
        lines = [_SCALED, *[_GAPS] * bool(task.schema.feature_names)]
    is_pretrained = isinstance(module, Pretrained)
    code = "\n".join([*lines, *(f"# {line}" for line in remarks)]) if is_pretrained else ""
    if note is None:
        readme = f"A model trained with fedmoo. With this as `folder`:\n\n```python\n{code}\n```\n"
    else:
        fields, for_code = ({}, {}) if note else _about_onnx(model)
        described |= for_code
        fields["note"] = note and as_markdown(Page.of(Notice(note)))
        fields |= {"has_trees": isinstance(module, Trees), "is_linear": isinstance(module, Linear)}
        readme = _readme().render(fields, library_code=code, notes=lines + remarks)
    (folder / "schema.json").write_text(json.dumps(described, indent=1), encoding="utf-8")
    (folder / "README.md").write_text(readme, encoding="utf-8")


def _about_onnx(model: "SavedModel") -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of the README's template, and those that its code needs in schema.json."""
    from fedmoo_app.runs.saved.onnx_model import sample_input
    from fedmoo_app.runs.saved.onnx_table import columns_of, fills_gaps

    preprocessing, task, schema = model.preprocessing, model._task, model.preprocessing.schema
    name, dtype, shape = sample_input(schema)
    columns = [each.described(schema) for each in columns_of(preprocessing)]
    rows = [(each["input"], each["type"]) for each in columns[:_MOST_COLUMNS_LISTED]]
    title = f"These are the first {len(rows)}." if len(rows) < len(columns) else ""
    fields = {
        "schema": schema,
        "form": "columns" if columns else schema.input_kind,
        "input": name,
        "dtype": dtype.__name__,
        "shape": shape,
        "batch": " x ".join(map(str, ("N", *shape))),
        "columns": as_markdown(Page.of(Table("", title, {"Input": "", "Type": ""}, rows))),
        "fills_gaps": fills_gaps(preprocessing),
        "is_literal": preprocessing.conventions.literal_values,
        "has_decimal_comma": preprocessing.keys.decimal_mark == "comma",
        "far": FAR_DEVIATIONS,
        "word_pattern": ascii(text.WORD.pattern),
        "longest_text": text.LONGEST_TOKEN * text.MOST_TOKENS,
        "task": next((name for name, kind in TASKS.items() if type(task) is kind), ""),
        "has_threshold": bool(task.decision and task.decision.log_odds),
    }
    gaps = {"missing_marks": sorted(GAPS | DASHES_AND_DOTS), "missing_pattern": GAP_WORD.pattern}
    return fields, {"columns": columns, **gaps} if columns else {}


def _readme() -> jinja2.Template:
    environment = jinja2.Environment(
        trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    return environment.from_string(Path(__file__).with_name("export_readme.md").read_text("utf-8"))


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
    config.revision = module.commit or None
    if isinstance(module, LanguageModel):
        config.task_type = "SEQ_2_SEQ_LM" if net.config.is_encoder_decoder else "CAUSAL_LM"
    config.save_pretrained(folder)
    named = {f"base_model.model.{name}": each.contiguous() for name, each in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})
