"""Times scatter-add and a graph network beside PyTorch, and the CPU's sparse products beside SciPy.

Usage: python benchmarks/sparse.py [GROUP...]. `ulpine bench sparse` has the comparison with cuSPARSE.
"""

import hashlib
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import scipy.sparse
import torch

import ulpine as up
import ulpine.torch
from timing import DEVICE, device_seconds, error, race, report, run_groups, wall_seconds

SHRINK = 1 if DEVICE == "cuda" else 64


def skewed(targets: int, count: int, power: int) -> torch.Tensor:
    return (targets * torch.rand(count, device=DEVICE, dtype=torch.float64) ** power).long()


def index_add() -> None:
    """scatter-add by int64 indices, with our checking and sorting counted"""
    cases = [(2**24, (), 2**16, 1), (2**22, (64,), 2**18, 1), (2**22, (64,), 2**18, 6), (2**16, (1024,), 50_000, 6)]
    for sources, row, targets, power in cases:
        index, source = skewed(targets, sources // SHRINK, power), torch.randn(sources // SHRINK, *row, device=DEVICE)
        target = torch.zeros(targets, *row, device=DEVICE)
        exact = target.double().index_add_(0, index, source.double())
        note = f"error {error(up.index_add(target, index, source), exact):.1e}"
        rivals = {
            "ulpine": partial(up.index_add, target, index, source),
            "atomics": partial(target.index_add_, 0, index, source),
            "planned": partial(up.index_add, target, up.IndexPlan(index, targets), source),
        }
        seconds = race(rivals, device_seconds)
        report(f"{list(source.shape)} into {targets}{', skewed' if power > 1 else ''}", seconds, note=note)


def train(mode: str) -> tuple[float, str]:
    """The seconds that a step takes, and a digest of the trained weights."""
    from torch_geometric.nn import GCN

    torch.manual_seed(0)
    nodes, edges = 2**17 // SHRINK, 2**21 // SHRINK
    graph = torch.stack([skewed(nodes, edges, 1), skewed(nodes, edges, 6)])
    features, labels = torch.randn(nodes, 64, device=DEVICE), torch.randint(16, (nodes,), device=DEVICE)
    model = GCN(64, 64, 2, 16).to(DEVICE)
    optimiser = torch.optim.Adam(model.parameters())

    def step() -> None:
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(features, graph), labels).backward()
        optimiser.step()

    if mode == "ulpine":
        ulpine.torch.enable(devices=[DEVICE])
    torch.use_deterministic_algorithms(mode == "deterministic")
    # The first steps compile and grow the allocator's pool.
    seconds = statistics.median([wall_seconds(step) for _ in range(9)][2:])
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    return seconds, hashlib.sha256(weights.cpu().numpy().tobytes()).hexdigest()[:12]


def gcn() -> None:
    """a training step of PyTorch Geometric's two-layer GCN on a skewed graph"""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        theirs = other.submit(train, "ulpine")
        # Importing takes seconds, so this process does it while the other runs.
        import torch_geometric  # noqa: F401

        _, other_digest = theirs.result()
    results = {mode: train(mode) for mode in ("deterministic", "atomics", "ulpine")}
    ulpine.torch.disable()
    digest = results["ulpine"][1]
    report("a step", {mode: results[mode][0] for mode in reversed(results)}, note=f"weights {digest}, {other_digest}")
    assert digest == other_digest, "two processes ended with different weights"


def laplacian() -> None:
    """the 5-point Laplacian of 10^6 rows on the CPU, into a new array"""
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(1000, 1000))
    for dtype in (np.float32, np.float64):
        theirs = scipy.sparse.kronsum(line, line, format="csr").astype(dtype)
        for columns in ((), (16,), (64,)):
            ours, x = up.Sparse(theirs), np.random.default_rng(0).random((10**6, *columns), dtype)
            rivals = {"ulpine": partial(ours.__matmul__, x), "scipy": partial(theirs.__matmul__, x)}
            np.testing.assert_allclose((ours @ x)[:5000], theirs[:5000] @ x, atol=1e-5)
            report(f"{np.dtype(dtype)} {list(x.shape)}", race(rivals, wall_seconds, 5 if columns else 25))


GROUPS = {group.__name__: group for group in (index_add, gcn, laplacian)}

if __name__ == "__main__":
    sys.exit(run_groups(GROUPS, sys.argv[1:]))
