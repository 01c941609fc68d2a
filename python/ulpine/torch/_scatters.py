"""Routes for the operators that add into indexed places. Each becomes one `index_add` along axis 0.

`index_add` checks everything before it writes, so a call that it refuses, for a bad index or anything else, is left
to PyTorch, which then fails in its own way.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ulpine._native import IndexPlan, index_add
from ulpine.torch._routes import route

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_INDICES = (torch.int32, torch.int64)


class _DeclinedError(Exception):
    pass


def _require(condition: bool) -> None:
    if not condition:
        raise _DeclinedError


def _declining(handler: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(handler)
    def attempt(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        if first.dtype not in _FLOATS or first.numel() == 0 or first.dim() == 0:
            return NotImplemented
        try:
            return handler(first, *args, **kwargs)
        except (_DeclinedError, IndexError, ValueError):
            return NotImplemented

    return attempt


def _route_forms(in_place: str, functional: str, with_out: str) -> Callable[[Callable[..., None]], None]:
    """Routes an operator's three forms to a function that updates its first argument."""

    def add(update: Callable[..., None]) -> None:
        def updated(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            update(target, *args, **kwargs)
            return target

        def copied(target: Tensor, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
            _require(out is None or (out.shape, out.dtype, out.device) == (target.shape, target.dtype, target.device))
            result = updated(target.clone(), *args, **kwargs)
            return result if out is None else out.copy_(result)

        route(in_place)(_declining(updated))
        route(functional, with_out)(_declining(copied))

    return add


def _require_operands(target: Tensor, index: Tensor, source: Tensor) -> None:
    _require(index.dtype in _INDICES and index.numel() > 0 and source.dtype == target.dtype)
    _require(index.device == source.device == target.device)


def _leading(dim: int, *arrays: Tensor) -> tuple[Tensor, ...]:
    """`arrays` with axis `dim` first. A view takes microseconds, so none is made needlessly."""
    return tuple(array.movedim(dim, 0) for array in arrays) if dim else arrays


def _counts(plan: IndexPlan, rows: Tensor) -> Tensor:
    """How many indices name each of `rows`, shaped to broadcast against them."""
    return plan.offsets(rows).diff().view(-1, *[1] * (rows.dim() - 1))


def _on_merged(target: Tensor, axes: int, update: Callable[[Tensor], object]) -> None:
    """Runs `update` on `target` with its first `axes` axes as one, through a copy if the strides demand it."""
    merged = target.flatten(0, axes - 1)
    if merged.data_ptr() == target.data_ptr():
        update(merged)
    else:
        # PyTorch refuses an output that overlaps itself, which a copy would hide.
        _require(all(stride or size == 1 for size, stride in zip(target.shape, target.stride(), strict=True)))
        update(merged)
        target.copy_(merged.view(target.shape))


@_route_forms("index_add_", "index_add", "index_add.out")
def _index_add(target: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> None:
    _require_operands(target, index, source)
    _require(index.dim() <= 1 and source.dim() == target.dim() and isinstance(alpha, (int, float)))
    target, source = _leading(dim, target, source)
    index_add(target, index if index.dim() else index[None], source, alpha=alpha)


def _scatter(
    target: Tensor, dim: int, index: Tensor, source: Tensor, add: Callable[[Tensor, Tensor, Tensor], object]
) -> None:
    """Turns a scatter of single elements into a call of `add` on whole rows."""
    _require_operands(target, index, source)
    _require(index.dim() == source.dim() == target.dim())
    target, index, source = _leading(dim, target, index, source)
    inner = tuple(slice(size) for size in index.shape[1:])
    if source.shape != index.shape or target.shape[1:] != index.shape[1:]:
        target, source = target[(slice(None), *inner)], source[(slice(len(index)), *inner)]
    _require(source.shape == index.shape and target.shape[1:] == index.shape[1:])
    # Graph libraries broadcast one index along each row.
    if all(stride == 0 or size == 1 for size, stride in zip(index.shape[1:], index.stride()[1:], strict=True)):
        add(target, index[(slice(None), *[0] * len(inner))] if inner else index, source)
        return
    width = math.prod(index.shape[1:])
    rows = index.long().clamp(-1, len(target)).flatten(1)
    places = (rows * width + torch.arange(width, device=index.device)).flatten()
    _on_merged(target, target.dim(), lambda flat: add(flat, places, source.flatten()))


@_route_forms("scatter_add_", "scatter_add", "scatter_add.out")
def _scatter_add(target: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    _scatter(target, dim, index, source, index_add)


@_route_forms("scatter_reduce_.two", "scatter_reduce.two", "scatter_reduce.two_out")
def _scatter_reduce(
    target: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> None:
    def add(rows: Tensor, places: Tensor, values: Tensor) -> None:
        plan = IndexPlan(places, len(rows))
        counts = _counts(plan, rows)
        sums = index_add(rows.clone() if include_self else rows.masked_fill(counts > 0, 0), plan, values)
        rows.copy_(sums if reduce == "sum" else sums.div_((counts + include_self).clamp(min=1)))

    _require(reduce in ("sum", "mean"))
    _scatter(target, dim, index, source, index_add if reduce == "sum" and include_self else add)


@route("_index_put_impl_")
@_declining
def _index_put(
    target: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    _require(accumulate and len(indices) <= target.dim())
    given = {axis: index.to(target.device) for axis, index in enumerate(indices) if index is not None}
    axes, values = list(given), values.to(target.device) if values.dim() == 0 else values
    _require(bool(axes))
    for index in given.values():
        _require_operands(target, index, values)
    rest = [size for axis, size in enumerate(target.shape) if axis not in given]
    # As in NumPy, the indices' shape replaces their axes if those are adjacent, and otherwise comes first.
    start = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    try:
        shape = torch.broadcast_shapes(*(index.shape for index in given.values()))
        values = values.expand(*rest[:start], *shape, *rest[start:])
    except RuntimeError:
        raise _DeclinedError from None
    values = values.movedim(list(range(start, start + len(shape))), list(range(len(shape)))).reshape(-1, *rest)

    places = None
    for axis, index in given.items():
        size = target.shape[axis]
        wrapped = torch.where(index < 0, index + size, index).long()
        if places is not None:
            wrapped = torch.where(
                (wrapped < 0) | (wrapped >= size), -1, places.clamp(-1, target.numel()) * size + wrapped
            )
        places = wrapped
    assert places is not None
    flat = places.reshape(-1)
    _on_merged(target.movedim(axes, list(range(len(axes)))), len(axes), lambda rows: index_add(rows, flat, values))
    return target


@route("embedding_dense_backward")
@_declining
def _embedding_gradient(gradient: Tensor, index: Tensor, weights: int, padding: int, by_frequency: bool) -> Tensor:
    _require_operands(gradient, index, gradient)
    _require(gradient.numel() == index.numel() * gradient.shape[-1] and weights > 0)
    index, rows = index.reshape(-1), gradient.new_zeros(weights, gradient.shape[-1])
    plan = IndexPlan(index, weights) if by_frequency else None
    index_add(rows, plan or index, gradient.reshape(-1, gradient.shape[-1]))
    if 0 <= padding < weights:
        rows[padding].zero_()
    return rows.div_(_counts(plan, rows).clamp(min=1)) if plan else rows
