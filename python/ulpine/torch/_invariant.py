"""Routes for `invariant`: the operators in which PyTorch's rounding depends on the batch or on an element's place."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

import ulpine as up
from ulpine._tracing import Fused
from ulpine.torch._routes import route

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
Dims = Sequence[int] | None


def _axes(x: torch.Tensor, dims: Dims, dtype: torch.dtype | None = None) -> tuple[int, ...] | None:
    """The axes to work along, or None for a call that is not ours: PyTorch refuses it, or it rounds nothing."""
    rank = x.dim()
    if x.dtype not in _FLOATS or dtype not in (None, *_FLOATS) or rank == 0 or x.numel() == 0:
        return None
    axes = tuple(sorted({dim % rank for dim in dims if -rank <= dim < rank})) if dims else tuple(range(rank))
    return axes if not dims or len(axes) == len(dims) else None


@cache
def _fused(function: Callable[..., Any], dtype: torch.dtype | None, *args: Any, **options: Any) -> Fused:
    """`function`, after the cast that PyTorch's `dtype` argument stands for."""
    return up.fuse(lambda x: function(x if dtype is None else x.astype(dtype), *args, **options))


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def handler(x: torch.Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
        axes = _axes(x, dims, dtype)
        return NotImplemented if axes is None else _fused(function, dtype, axes, keepdims=keepdim)(x)

    return handler


def _softmax(function: Callable[..., Any]) -> Callable[..., Any]:
    def handler(x: torch.Tensor, dim: int, half_to_float: bool) -> Any:
        axes = _axes(x, [dim])
        return NotImplemented if axes is None else _fused(function, torch.float32 if half_to_float else None, axes)(x)

    return handler


_norm = _reduction(up.norm)

route("sum.dim_IntList", invariant_only=True)(_reduction(up.sum))
route("mean.dim", invariant_only=True)(_reduction(up.mean))
route("_softmax", invariant_only=True)(_softmax(up.softmax))
route("_log_softmax", invariant_only=True)(_softmax(up.log_softmax))


@route("linalg_vector_norm", invariant_only=True)
def _vector_norm(x: torch.Tensor, order: float = 2, *args: Any, dtype: Any = None) -> Any:
    return _norm(x, *args) if order == 2 and dtype in (None, x.dtype) else NotImplemented


@route("cumsum", invariant_only=True)
def _cumsum(x: torch.Tensor, dim: int, *, dtype: Any = None) -> Any:
    return NotImplemented if _axes(x, [dim], dtype) is None else _fused(up.cumsum, dtype, dim)(x)


@cache
def _normalisation(axes: tuple[int, ...], statistics: torch.dtype) -> Fused:
    def normalise(x: Any, eps: Any, weight: Any = None, bias: Any = None) -> Any:
        mean, scale = x.mean(axes, keepdims=True), up.rsqrt(x.var(axes, keepdims=True) + eps)
        return up.layer_norm(x, weight, bias, axis=axes, eps=eps), mean.astype(statistics), scale.astype(statistics)

    return up.fuse(normalise)


@route("native_layer_norm", invariant_only=True)
def _layer_norm(x: torch.Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    affine = {name: array for name, array in (("weight", weight), ("bias", bias)) if array is not None}
    axes, expected = _axes(x, range(-len(shape), 0)), (x.shape[-len(shape) :], x.dtype, x.device)
    if axes is None or not shape or expected[0] != tuple(shape):
        return NotImplemented
    if any((array.shape, array.dtype, array.device) != expected for array in affine.values()):
        return NotImplemented
    # These are the types that PyTorch's backward kernels expect.
    statistics = torch.promote_types(x.dtype, torch.float32) if x.is_cuda else x.dtype
    return _normalisation(axes, statistics)(x, eps, **affine)


def _elementwise(function: Fused, x: torch.Tensor) -> Any:
    if x.dtype not in _FLOATS:
        return NotImplemented
    # PyTorch's result keeps the order of its input's axes in memory, such as channels-last.
    return function(x, out=None if x.is_contiguous() else torch.empty_like(x))


@route("gelu", invariant_only=True)
def _gelu(x: torch.Tensor, *, approximate: str = "none") -> Any:
    function = {"none": up.gelu, "tanh": up.gelu_tanh}.get(approximate)
    return _elementwise(function, x) if function else NotImplemented


@route("silu", invariant_only=True)
def _silu(x: torch.Tensor) -> Any:
    return _elementwise(up.silu, x)


# This operator is made of others, so it is met above autograd; in inference mode, below it.
@route("scaled_dot_product_attention", layout="Autograd", invariant_only=True)
@route("scaled_dot_product_attention", invariant_only=True)
def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any = None, *args: Any, **options: Any
) -> Any:
    """PyTorch's plain path, whose products and softmax are routed in their turn."""
    if query.is_nested or not query.dtype == key.dtype == value.dtype:
        return NotImplemented
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(query, key, value, mask, *args, **options)[0]
