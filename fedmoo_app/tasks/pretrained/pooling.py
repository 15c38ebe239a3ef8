"""How a model of sentence-transformers turns its tokens' states into one vector."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.model_names import ModelName

FILE = "1_Pooling/config.json"
# Each mode's flag in that file, and its meaning. Several are concatenated in this order.
_MODES = {
    "cls": ("cls_token", "the first token"),
    "max": ("max_tokens", "the maximum over the tokens"),
    "mean": ("mean_tokens", "the mean over the tokens"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", "the sum over the n tokens / sqrt(n)"),
    "weightedmean": ("weightedmean_tokens", "the mean over the tokens with weights 1, 2, 3, ..."),
    "lasttoken": ("lasttoken", "the last token"),
}


def pooling_of(name: ModelName, first_or_mean: bool) -> tuple[str, ...]:
    """Empty for a model that is not of sentence-transformers."""
    file = name.optional_file(FILE, must_know=not first_or_mean)
    if file is None:
        return ()
    config: dict[str, Any] = json.loads(file.read_bytes())
    if first_or_mean:
        is_first = config.get("pooling_mode_cls_token") or config.get("pooling_mode") == "cls"
        return ("cls" if is_first else "mean",)
    flags = [key.removeprefix("pooling_mode_") for key, is_on in config.items() if is_on is True]
    flagged = [mode for mode, (flag, _) in _MODES.items() if flag in flags]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if unknown := [mode for mode in modes if mode not in _MODES]:
        raise FedmooError(
            f"pools by {unknown[0]!r}, which is not one of {', '.join(_MODES)}. Build it in a "
            "module:factory"
        )
    return modes


def pooled(hidden: Tensor, mask: Tensor, modes: Sequence[str]) -> Tensor:
    """`mask` is 0 for padding, on either side."""
    rows, mask = torch.arange(len(hidden), device=hidden.device), mask[..., None]

    def by(mode: str) -> Tensor:
        if mode == "cls":
            return hidden[rows, mask[..., 0].argmax(dim=1)]
        if mode == "lasttoken":
            return hidden[rows, mask[..., 0].cumsum(dim=1).argmax(dim=1)]
        if mode == "max":
            return hidden.masked_fill(mask == 0, -torch.inf).amax(dim=1)
        weights = mask * mask.cumsum(dim=1) if mode == "weightedmean" else mask
        total = weights.sum(dim=1)
        total = total.sqrt() if mode == "mean_sqrt_len_tokens" else total
        return (hidden * weights).sum(dim=1) / total

    return torch.cat([by(mode) for mode in modes], dim=1)


def save_pooling(folder: Path, modes: Sequence[str], width: int) -> str:
    """Returns the pooling in words."""
    config: dict[str, Any] = {f"pooling_mode_{_MODES[mode][0]}": mode in modes for mode in _MODES}
    if list(modes) != [mode for mode in _MODES if mode in modes]:
        config = {"pooling_mode": list(modes)}
    (folder / FILE).parent.mkdir()
    text = json.dumps(config | {"word_embedding_dimension": width})
    (folder / FILE).write_text(text, encoding="utf-8")
    return ", followed by ".join(_MODES[mode][1] for mode in modes)
