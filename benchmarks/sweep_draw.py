"""Draws the shapes, layouts, types and sparsity patterns of a sweep's rows."""

import math
import random
from collections.abc import Sequence
from typing import TypeVar

import torch

T = TypeVar("T")

LAYOUTS = ["plain"] * 5 + ["transposed"] * 2 + ["sliced", "misaligned", "stepped"]
FLOATS = [torch.float32] * 4 + [torch.bfloat16, torch.float16, torch.float64]
PATTERNS = ["uniform", "banded", "power law", "blocks", "mostly empty", "one long row"]


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.").replace("float", "f").replace("uint", "u").replace("int", "i")


class Draw:
    """The choices of one row, which follow from `seed` alone. Its largest array has about `size` elements."""

    def __init__(self, seed: str, device: str, size: int | None = None) -> None:
        self.random, self.device = random.Random(seed), device
        self.generator = torch.Generator(device).manual_seed(self.random.getrandbits(62))
        most = 26 if device == "cuda" else 24
        # Small calls all cost the same, so most rows are large enough to show their kernels.
        drawn = self.between(2**6, 2**18) if self.chance(0.25) else self.between(2**18, 2**most)
        self.size = size or drawn
        self.arrays: list[str] = []

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def one_of(self, choices: Sequence[T]) -> T:
        return self.random.choice(choices)

    def between(self, least: float, most: float) -> int:
        """A whole number whose logarithm is uniform."""
        return round(least * (most / least) ** self.random.random())

    def side(self, length: float) -> int:
        """About `length`: a power of two, a multiple of 8 or any number, as often as each other."""
        return max(1, self.one_of([2 ** round(math.log2(length)), round(length / 8) * 8 or 2, round(length)]))

    def shape(self, rank: int) -> tuple[int, ...]:
        shares = [self.random.uniform(0.05, 1) for _ in range(rank)]
        sides = [self.side(self.size ** (share / sum(shares))) for share in shares[1:]]
        return (max(1, self.size // math.prod(sides)), *sides)

    def values(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        normal = torch.randn(tuple(shape), device=self.device, generator=self.generator)
        return (normal if dtype.is_floating_point else (normal * 20).abs()).to(dtype)

    def array(self, shape: Sequence[int], dtype: torch.dtype, layouts: Sequence[str] = LAYOUTS) -> torch.Tensor:
        """An array in one of `layouts`, which is noted for the row's label."""
        layout, rank, axis = self.one_of(layouts), len(shape), int(self.random.random() * len(shape))
        pad, (*outer, last) = self.one_of([1, 3, 8, 64]), shape
        if rank == 1 and layout in ("transposed", "permuted", "sliced"):
            layout = "plain"
        if layout == "transposed":
            array = self.values((*outer[:-1], last, outer[-1]), dtype).mT
        elif layout == "permuted":
            order = self.random.sample(range(rank), rank)
            array = self.values([shape[axis] for axis in order], dtype).permute([order.index(i) for i in range(rank)])
            layout = "order " + "".join(map(str, order))
        elif layout == "sliced":
            array, layout = self.values((*outer, last + pad), dtype)[..., :last], f"rows+{pad}"
        elif layout == "misaligned":
            array = self.values([math.prod(shape) + 1], dtype)[1:].view(shape)
        elif layout == "stepped":
            array = self.values((*outer, 2 * last), dtype)[..., ::2]
        elif layout == "broadcast":
            array, layout = self.values([1 if i == axis else side for i, side in enumerate(shape)], dtype), "plain"
        else:
            array = self.values(shape, dtype)
        self.arrays.append("×".join(map(str, array.shape)) + ("" if layout == "plain" else f" {layout}"))
        return array

    def indices(self, count: int, limit: int, power: int = 1) -> torch.Tensor:
        """Numbers below `limit`, which crowd toward 0 as `power` grows."""
        uniform = torch.rand(count, device=self.device, dtype=torch.float64, generator=self.generator)
        return (limit * uniform**power).long()

    def sparse(self, entries: int, dtype: torch.dtype) -> torch.Tensor:
        """A CSR matrix of at most about `entries`, with 32-bit indices."""
        pattern, per_row = self.one_of(PATTERNS), self.between(2, 300)
        height = max(8, entries // per_row)
        width = max(per_row * 4, int(height * self.one_of([1, 1, 1, 0.1, 4])))
        rows, columns = self.indices(entries, height), self.indices(entries, width)
        if pattern == "banded":
            columns = (rows * width // height + columns % (2 * per_row)) % width
        elif pattern == "power law":
            rows, columns = self.indices(entries, height, 5) * 7919 % height, self.indices(entries, width, 3)
        elif pattern == "blocks":
            columns = ((rows // 16 * 7919 + columns % (per_row // 8 + 1) * 104729) * 16 + columns // 64 % 16) % width
        elif pattern == "mostly empty":
            rows = rows // 32 * 32
        elif pattern == "one long row":
            rows[: entries // 4] = height // 2
        places = torch.unique(rows * width + columns)
        offsets = torch.searchsorted(places, torch.arange(height + 1, device=self.device) * width)
        self.arrays.append(f"{height}×{width} {pattern}, {len(places)} entries")
        values = self.values(places.shape, dtype)
        return torch.sparse_csr_tensor(offsets.int(), (places % width).int(), values, (height, width))
