"""One forward and one backward pass for many samples, each of which is a batch of its own.

Under `vmap` the model's code sees one sample, and has no axis along which to reach another. Each
sample also has its own view of every trainable tensor, so autograd finds its gradient however the
tensor is used. That is slow for large weights. Linear layers, convolutions and embeddings therefore
compute with the shared weight, and only their inputs and output gradients are kept.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional, grad
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from fedmoo_app.backends.frozen_linear import FrozenLinear
from fedmoo_app.backends.sample_gradients import (
    Products,
    SampleGradients,
    TableRows,
    Whole,
    are_products_smaller,
    total_of,
)
from fedmoo_app.backends.small_maps import SmallMapConv2d
from fedmoo_app.backends.team_layers import embedding_by_table
from fedmoo_app.base.errors import FedmooError

# For an operation without a rule, `vmap` loops over the samples, which is still right.
warnings.filterwarnings("ignore", "There is a performance drop because we have not yet implemented")

# A loop that waits for a condition would never end.
_MOST_CONDITIONS = 500
BRANCHES = "the model branches on a sample's values or on a random draw"

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_WEIGHT_GRADIENTS: dict[object, Callable[..., Tensor]] = {
    functional.conv1d: grad.conv1d_weight,
    functional.conv2d: grad.conv2d_weight,
    functional.conv3d: grad.conv3d_weight,
}


class _Use(NamedTuple):
    """Of a trainable tensor by a layer. `gradients` takes the gradient of the layer's output."""

    tensor: int
    output: GradientEdge
    gradients: Callable[[Tensor], SampleGradients]


class SamplePass(TorchFunctionMode):
    """For one call of `forward`, and then one of `gradients`."""

    def __init__(
        self, layers: Sequence[nn.Module], trainable: Sequence[Tensor], count: int
    ) -> None:
        super().__init__()
        self._layers, self._trainable, self._count = layers, trainable, count
        self._own = [x.detach().expand(count, *x.shape).requires_grad_() for x in trainable]
        self._uses: list[_Use] = []
        self._conditions: list[Tensor] = []
        # Of the tensors that the model sees, by their ids.
        self._numbers: dict[int, int] = {}
        self._level = 0

    def forward(self, call: Callable[[dict[str, Tensor]], Any], inputs: dict[str, Tensor]) -> Any:
        """What `call` makes of each sample's `inputs`, stacked along a first axis like them."""

        def of_one(own: list[Tensor], inputs: dict[str, Tensor]) -> Any:
            self._level = _functorch.maybe_get_level(own[0])
            self._numbers = {id(each): number for number, each in enumerate(own)}
            with self._prepared_layers(own), self:
                return call(inputs)

        versions = [each._version for each in self._own]
        outputs = torch.vmap(of_one, randomness="different")(self._own, inputs)
        # The samples' views share their memory, so what one wrote has reached the others.
        if versions != [each._version for each in self._own]:
            raise FedmooError("the model writes into its parameters")
        return outputs

    def have_branched(self) -> Tensor | None:
        """A condition on a sample's values is taken to be false, whatever the samples are. Those
        for which one was true have been computed wrongly.
        """
        return torch.stack(self._conditions).any(dim=0) if self._conditions else None

    def gradients(self, loss: Tensor) -> dict[int, SampleGradients]:
        """By the tensor's number. `loss` is the sum of the samples' losses."""
        count = len(self._own)
        wanted: list[Any] = [*self._trainable, *self._own, *(use.output for use in self._uses)]
        found = torch.autograd.grad(loss, wanted, allow_unused=True)
        if any(each is not None for each in found[:count]):
            raise FedmooError("the model holds a trainable tensor outside its layers")
        uses: list[list[SampleGradients]] = [
            [] if each is None else [Whole(each.to_dense())] for each in found[count : 2 * count]
        ]
        # Nothing here draws, so threads need not take turns with torch's generator.
        with torch._C.DisableTorchFunction():
            for use, gradient in zip(self._uses, found[2 * count :], strict=True):
                if gradient is not None:
                    uses[use.tensor].append(use.gradients(gradient.float()))
            return {n: total_of(x, self._trainable[n].shape) for n, x in enumerate(uses) if x}

    @contextlib.contextmanager
    def _prepared_layers(self, own: list[Tensor]) -> Iterator[None]:
        """Afterwards they have their old attributes, whatever the pass has assigned."""
        by_id = {id(old): new for old, new in zip(self._trainable, own, strict=True)}
        tables: list[dict[str, Any]] = [
            table for x in self._layers for table in (vars(x), x._parameters, x._buffers)
        ]
        saved = [table.copy() for table in tables]
        try:
            for layer in self._layers:
                parameters: dict[str, Any] = layer._parameters
                for name, old in parameters.items():
                    parameters[name] = by_id.get(id(old), old)
                if type(layer) is SmallMapConv2d:
                    vars(layer)["forward"] = functools.partial(nn.Conv2d.forward, layer)
                elif has_own_product(layer):
                    vars(layer)["forward"] = functools.partial(self._by_rows, layer.forward)
            yield
        finally:
            for table, before in zip(tables, saved, strict=True):
                table.clear()
                table.update(before)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        rule, kwargs = _RULES.get(func), kwargs or {}
        if rule and self._is_in_charge():
            with temporarily_pop_interpreter_stack():
                result = rule(self, func, *args, **kwargs)
            if result is not None:
                if isinstance(result, tuple):
                    return tuple(map(self._seen_by_model, result))
                return self._seen_by_model(result) if isinstance(result, Tensor) else result
        if func is functional.embedding and _functorch.is_batchedtensor(args[1]):
            func = embedding_by_table
        return func(*args, **kwargs)

    def _is_in_charge(self) -> bool:
        """The model may use a transform of its own."""
        return _functorch.maybe_current_level() == self._level

    def _stacked(self, x: Tensor) -> Tensor:
        """Every sample's `x`, along a new first axis."""
        return _functorch._remove_batch_dim(x, self._level, self._count, 0)

    def _seen_by_model(self, stacked: Tensor) -> Tensor:
        return _functorch._add_batch_dim(stacked, 0, self._level)

    def _shared(self, x: Tensor | None) -> Tensor | None:
        """The one copy of a trainable tensor. It needs a gradient, so that outputs get theirs."""
        number = self._numbers.get(id(x))
        return x if number is None else self._trainable[number].detach().requires_grad_()

    def _are_shared(self, *tensors: Tensor | None) -> bool:
        return all(
            x is None or id(x) in self._numbers or not _functorch.is_batchedtensor(x)
            for x in tensors
        )

    def _note(
        self, tensor: Tensor | None, output: Tensor, gradients: Callable[[Tensor], SampleGradients]
    ) -> None:
        if id(tensor) in self._numbers and output.requires_grad:
            self._uses.append(_Use(self._numbers[id(tensor)], get_gradient_edge(output), gradients))

    def _by_rows(self, linear: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        if not self._is_in_charge():
            return linear(input)
        with temporarily_pop_interpreter_stack(), torch._C.DisableTorchFunction():
            return self._seen_by_model(linear(self._stacked(input)))

    # Each rule returns the stacked results, or None to leave the operation to `vmap`.

    def _linear(
        self, _: object, input: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor | None:
        if not (weight.ndim == 2 and self._are_shared(weight, bias)):
            return None
        if bias is not None and bias.shape != weight.shape[:1]:
            return None
        return self._product(self._stacked(input), weight, bias)

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows, matrix = x.reshape(-1, x.shape[-1]), self._shared(weight)
        assert matrix is not None
        # With two axes the output is no view, whose gradient a change in place would divert.
        output = functional.linear(rows, matrix.flatten(1), self._shared(bias))
        shape, kept = (self._count, len(rows) // self._count, -1), rows.detach()
        self._note(
            weight, output, lambda g: Products(kept.float().reshape(shape), g.reshape(shape))
        )
        self._note(bias, output, lambda g: Whole(g.reshape(shape).sum(dim=1)))
        return output.view(*x.shape[:-1], len(matrix))

    def _convolution(
        self,
        convolve: Callable[..., Tensor],
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        if isinstance(padding, str) or not self._are_shared(weight, bias):
            return None
        stacked, count, shape = self._stacked(input), self._count, weight.shape
        if stacked.ndim != len(shape) + 1:
            return None
        # Flattening would lose the strides that mark images of one channel as channels last.
        x, kernel = (
            stacked.squeeze(1) if stacked.shape[1] == 1 else stacked.flatten(0, 1),
            shape[2:],
        )
        steps = [_by_axis(each, len(kernel)) for each in (stride, padding, dilation)]
        sides = [
            (side + 2 * pad - spacing * (taps - 1) - 1) // step + 1
            for side, taps, step, pad, spacing in zip(x.shape[2:], kernel, *steps, strict=True)
        ]
        places = torch.Size([len(x), *sides])
        is_trained = id(weight) in self._numbers
        if is_trained and groups == 1 and are_products_smaller(places.numel() // count, shape):
            windows = _windows(x, kernel, *steps).reshape(*places, -1)
            output = self._product(windows, weight, bias).movedim(-1, 1)
            # Like torch's own convolution, answer in the layout of the input.
            if x.is_contiguous() or x.stride(1) != 1:
                output = output.contiguous()
            return torch.unflatten(output, 0, (count, -1))
        output, kept = (
            convolve(x, self._shared(weight), self._shared(bias), *steps, groups),
            x.detach(),
        )

        def of_weight(gradient: Tensor) -> Whole:
            """As one convolution in which each sample is a group of channels."""
            given, back = (
                torch.unflatten(each, 0, (count, -1)).transpose(0, 1).flatten(1, 2).contiguous()
                for each in (kept.float(), gradient)
            )
            size = count * shape[0], *shape[1:]
            found = _WEIGHT_GRADIENTS[convolve](given, size, back, *steps, count * groups)
            return Whole(found.reshape(count, *shape))

        self._note(weight, output, of_weight)
        self._note(
            bias, output, lambda g: Whole(g.flatten(2).sum(2).view(count, -1, shape[0]).sum(1))
        )
        return torch.unflatten(output, 0, (count, -1))

    def _embedding(
        self, _: object, input: Tensor, weight: Tensor, padding_idx: int | None = None, **rest: Any
    ) -> Tensor | None:
        if rest.get("max_norm") is not None:
            raise FedmooError("an embedding's max_norm writes into the model")
        if id(weight) not in self._numbers:
            return None
        if rest.get("scale_grad_by_freq"):
            raise FedmooError("an embedding scales its gradient by the frequency in the batch")
        stacked, table = self._stacked(input), self._shared(weight)
        assert table is not None
        ids = stacked.reshape(self._count, -1).to(torch.int64, copy=True)
        output = functional.embedding(ids, table)

        def of_table(gradient: Tensor) -> TableRows:
            if padding_idx is not None:
                gradient = gradient.masked_fill((ids == padding_idx % len(table))[..., None], 0)
            return TableRows(ids, gradient)

        self._note(weight, output, of_table)
        return output.view(*stacked.shape, table.shape[1])

    def _attention(
        self,
        attend: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """The fused kernels take the samples as their batch."""
        given = [query, key, value] + ([] if attn_mask is None else [attn_mask])
        axes = max(3, *(each.ndim for each in given))
        stacked = [self._stacked(x)[(slice(None), *[None] * (axes - x.ndim))] for x in given]
        batch = max(each.shape[1] for each in stacked)
        if axes == 4:
            stacked = [x.expand(-1, batch, -1, -1, -1).flatten(0, 1) for x in stacked]
        output = attend(*stacked, *[None] * (attn_mask is None), *args, **kwargs)
        if axes == 4:
            return torch.unflatten(output, 0, (self._count, batch))
        return output[:, 0] if all(each.ndim < 3 for each in given) else output

    def _one_by_one(self, function: Callable[..., Any], *args: Any) -> tuple[Tensor, ...]:
        """For a layer that `vmap` cannot batch."""
        parts = functools.cache(lambda x: self._stacked(x).unbind())

        def own(sample: int, x: Tensor) -> Tensor:
            return parts(x)[sample] if _functorch.is_batchedtensor(x) else x

        results = [
            function(*tree_map_only(Tensor, functools.partial(own, sample), args))
            for sample in range(self._count)
        ]
        return tuple(map(torch.stack, zip(*results, strict=True)))

    def _condition(self, _: object, x: Tensor) -> bool | None:
        if not _functorch.is_batchedtensor(x):
            return None
        if len(self._conditions) >= _MOST_CONDITIONS:
            raise FedmooError(BRANCHES)
        self._conditions.append(self._stacked(x).reshape(self._count) != 0)
        return False


_RULES: dict[object, Callable[..., Any]] = {
    functional.linear: SamplePass._linear,
    functional.embedding: SamplePass._embedding,
    functional.scaled_dot_product_attention: SamplePass._attention,
    Tensor.__bool__: SamplePass._condition,
    **dict.fromkeys(_WEIGHT_GRADIENTS, SamplePass._convolution),
    **dict.fromkeys(_RECURRENT, SamplePass._one_by_one),
}


def has_own_product(layer: nn.Module) -> bool:
    """Those read a tensor's memory, which `vmap` hides. They treat each row separately."""
    forward = vars(layer).get("forward")
    return type(layer) is FrozenLinear or type(forward).__module__ == FrozenLinear.__module__


def _by_axis(setting: int | Sequence[int], axes: int) -> list[int]:
    return (([*setting] if isinstance(setting, Sequence) else [setting]) * axes)[:axes]


def _windows(x: Tensor, kernel: torch.Size, *steps: list[int]) -> Tensor:
    """What a convolution reads for each output: N x places... x channels x taps..."""
    stride, padding, dilation = steps
    x = functional.pad(x, [side for pad in reversed(padding) for side in (pad, pad)])
    for axis, taps in enumerate(kernel):
        reach = dilation[axis] * (taps - 1) + 1
        x = x.unfold(2 + axis, reach, stride[axis])[..., :: dilation[axis]]
    return x.movedim(1, 1 + len(kernel))
