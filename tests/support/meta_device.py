"""Torch's meta device as a stand-in for a GPU: it has shapes, and no values."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# As on a GPU, these take indices or a source from the host.
_MAY_MIX = (aten.copy_.default, aten.index.Tensor)
_VALUE = 0.01


class _Strict(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu, self._last = gpu, None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if not any(each.is_meta for each in tensors):
            return func(*args, **kwargs or {})
        if func not in _MAY_MIX and any(each.is_cpu and each.ndim for each in tensors):
            raise RuntimeError(f"{func} got a tensor on the CPU")
        if func is aten.copy_.default and args[0].is_cpu:
            self._gpu.waits += 1
            return args[0].fill_(_VALUE)
        is_copy = func is aten._to_copy.default and str(kwargs.get("device")) == "cpu"
        if is_copy or func in (
            aten._local_scalar_dense.default,
            aten.equal.default,
            aten.allclose.default,
        ):
            self._gpu.waits += 1
            like = torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
            like.fill_(_VALUE if like.is_floating_point() else self._last != aten.any.default)
            return like if is_copy else like.item() if len(tensors) == 1 else True
        self._last = func
        return func(*args, **kwargs or {})


class MetaGpu(TorchFunctionMode):
    """Refuses a tensor that was left on the CPU. Reading one back gives made-up values, and counts
    among the `waits`.
    """

    waits = 0

    def __enter__(self):
        self._strict = _Strict(self).__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._strict.__exit__(*error)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.tolist:
            return args[0].cpu().tolist()
        return func(*args, **kwargs or {})
