"""Routes for a sparse matrix times a dense one, in either order. `torch.sparse.mm` and `@` are built from these."""

from typing import Any

import torch
from torch import Tensor

from ulpine._native import SparseStorage
from ulpine._sparse import _parts_of_tensor
from ulpine.torch._routes import route

_LAYOUTS = (torch.sparse_csr, torch.sparse_csc, torch.sparse_coo)


def _can_add(addend: Tensor, dense: Tensor, shape: tuple[int, int]) -> bool:
    sizes = zip(reversed(addend.shape), reversed(shape), strict=False)
    is_alike = (addend.layout, addend.dtype, addend.device) == (torch.strided, dense.dtype, dense.device)
    return is_alike and addend.dim() <= 2 and all(size in (1, wanted) for size, wanted in sizes)


def _product(addend: Tensor | None, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Any:
    is_flipped = a.layout is torch.strided
    sparse, dense = (b, a) if is_flipped else (a, b)
    dtype, device, layout, left, right = dense.dtype, dense.device, sparse.layout, a.shape, b.shape
    if (
        layout not in _LAYOUTS
        or (dense.layout, sparse.dtype, sparse.device) != (torch.strided, dtype, device)
        or dtype not in (torch.float32, torch.float64)
        or (len(left), len(right), sparse.dense_dim()) != (2, 2, 0)
        or left[1] != right[0]
        or not (isinstance(alpha, (int, float)) and isinstance(beta, (int, float)))
    ):
        return NotImplemented
    shape = (left[0], right[1])
    if addend is not None and not _can_add(addend, dense, shape):
        return NotImplemented
    format, first, second, values = _parts_of_tensor(sparse.detach() if sparse.requires_grad else sparse)
    try:
        matrix = SparseStorage(format, right if is_flipped else left, (first, second, values()), None)
    except (IndexError, ValueError):
        return NotImplemented
    if not is_flipped and beta == 0:
        return matrix.multiply(dense, None, alpha, 0, None)
    out = dense.new_empty(shape)
    if addend is not None and beta != 0:
        out.copy_(addend)
    if is_flipped:
        matrix.transposed().multiply(dense.T, out.T, alpha, beta, None)
        return out
    return matrix.multiply(dense, out, alpha, beta, None)


@route("mm", layout="Sparse")
@route("mm", layout="SparseCsr")
def _mm(a: Tensor, b: Tensor) -> Any:
    return _product(None, a, b, 0, 1)


@route("addmm", layout="Sparse")
@route("addmm", layout="SparseCsr")
def _addmm(addend: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _product(addend, a, b, beta, alpha)
