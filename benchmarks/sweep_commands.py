"""Times the command line beside the Python script that a user would write in its place, start-up and files included."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from sweep_draw import Draw
from timing import error

SCRIPT = """
import numpy, {library} as m
a, b = (m.asarray(numpy.load(name + ".npy")) for name in "ab")
result = {expression}
numpy.save("{library}.npy", result.get() if hasattr(result, "get") else result)
"""


def time_command(draw: Draw, is_product: bool) -> tuple[str, dict[str, float], float]:
    """The label, each rival's seconds, and our error. Ours runs twice, so that its kernels are in the disk cache."""
    height, width = (draw.side(draw.size**0.5) for _ in range(2))
    a, b = draw.values((height, width), torch.float32), draw.values((width, height), torch.float32)
    if is_product:
        arguments, expression, exact = ["matmul", "a.npy", "b.npy"], "a @ b", a.double() @ b.double()
    else:
        b = b.view_as(a)
        arguments, expression = ["eval", "tanh(a*b) + a", "a=a.npy", "b=b.npy"], "m.tanh(a*b) + a"
        exact = torch.tanh(a.double() * b) + a
    ours = ["ulpine", *arguments, "-o", "ours.npy", "--device", "cuda:0" if draw.device == "cuda" else "cpu"]
    commands = [("ulpine", ours)] * 2
    for library in ("numpy", "cupy") if draw.device == "cuda" else ("numpy",):
        commands.append((library, [sys.executable, "-c", SCRIPT.format(library=library, expression=expression)]))
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, array in (("a", a), ("b", b)):
            np.save(Path(folder, name), array.cpu().numpy())
        for name, command in commands:
            start = time.perf_counter()
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
            seconds[name] = time.perf_counter() - start
        found = torch.from_numpy(np.load(Path(folder, "ours.npy"))).to(draw.device)
    return f"ulpine {arguments[0]} f32: {height}×{width}", seconds, error(found, exact)
