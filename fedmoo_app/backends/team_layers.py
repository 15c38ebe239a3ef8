"""The layers that `vmap` would compute wrongly for a team of clients, or not at all."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# No table has this row, whichever client's offset is added to it.
_NO_ROW = 2**30


class TeamLayers(TorchFunctionMode):
    """`is_real` has a 0 for each row that is only padding. `buffers` are the model's, by name."""

    def __init__(self, is_real: Tensor | None, buffers: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._is_real = is_real
        self._counters = {
            id(tensor): buffers.get(name.replace("running_mean", "num_batches_tracked"))
            for name, tensor in buffers.items()
        }

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is functional.batch_norm:
            func = self._batch_norm
        elif func is functional.embedding:
            func = embedding_by_table
        return func(*args, **kwargs or {})

    def _batch_norm(
        self,
        given: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training or self._is_real is None:
            # Under autocast the input is bfloat16, which CUDA's rule cannot mix with the rest.
            rest = running_mean, running_var, weight, bias, training, momentum, eps
            return functional.batch_norm(given.float(), *rest).to(given.dtype)
        x = given.float().reshape(*given.shape[:2], -1)
        count = self._is_real.sum() * x.shape[2]
        shares = (self._is_real / count).view(len(x), 1, 1)
        mean = (x * shares).sum(dim=(0, 2))
        variance = ((x - mean[:, None]).square() * shares).sum(dim=(0, 2))
        if running_mean is not None and running_var is not None:
            # One value a channel has no spread, so there it takes the running statistics.
            mean = torch.where(count > 1, mean, running_mean.clone())
            variance = torch.where(count > 1, variance, running_var.clone())
            unbiased = variance.detach() * count / (count - 1).clamp(min=1)
            running_mean.add_((mean.detach() - running_mean) * momentum)
            running_var.add_((unbiased - running_var) * momentum)
            if (counter := self._counters.get(id(running_mean))) is not None:
                counter.sub_((count <= 1).float())
        scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
        result = (x - mean[:, None]) * scale[:, None] + (0 if bias is None else bias[:, None])
        return result.reshape(given.shape).to(given.dtype)


def embedding_by_table(
    ids: Tensor, weight: Tensor, padding_idx: int | None = None, **rest: Any
) -> Tensor:
    """`vmap` joins its tables into one. In that, `padding_idx` is only the first table's row, and
    an id out of range is another table's.
    """
    rows = len(weight)
    ids = torch.where((ids >= 0) & (ids < rows), ids, _NO_ROW)
    vectors = functional.embedding(ids, weight, **rest | {"sparse": False})
    if padding_idx is None:
        return vectors
    return torch.where((ids == padding_idx % rows).unsqueeze(-1), vectors.detach(), vectors)
