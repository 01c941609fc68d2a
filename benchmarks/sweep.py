"""Times every operation on freshly drawn shapes, layouts, types and sparsity patterns, beside its fastest peer.

A ratio above 1 means that Ulpine is faster. On a GPU a row has two: by device events from a flushed cache, and by the
clock over back-to-back calls, which shows the host's share. Rows are sorted by the lower. GB/s counts each input and
the result once. The `command` group needs `ulpine` on PATH. In `scaling`, the ratios are how much the work grew over
how much the time did, and the same for the arrays and the peak memory. A wrong or failed row makes the exit code 1.

We check indices before writing anything, and the peers do not. So such a row below 1x ends with our speed by the clock
over that of a peer that does, and of one that also has repeatable bits. Those figures do not count toward its ratio.
"""

import argparse
import json
import math
import os
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

import timing
from sweep_commands import time_command
from sweep_draw import Draw
from sweep_rows import GROUPS, TOLERANCES, Call, Row


@dataclass
class Result:
    key: str
    label: str = ""
    # For each way of timing, each rival's seconds, with ours first.
    seconds: dict[str, dict[str, float]] = field(default_factory=dict)
    ratios: dict[str, float] = field(default_factory=dict)
    # Our speed over that of each of the row's `promising` peers.
    promising: dict[str, float] = field(default_factory=dict)
    note: str = ""
    failure: str = ""

    def record(self, way: str, seconds: dict[str, float]) -> None:
        ours, *peers = seconds.values()
        self.seconds[way], self.ratios[way] = seconds, min(peers) / ours

    def check(self, error: float, tolerance: float) -> None:
        if not error <= tolerance:
            self.failure = f"error {error:.1e}, above {tolerance:.0e}"

    def worst(self) -> float:
        return 0 if self.failure else min(self.ratios.values())

    def __str__(self) -> str:
        cells = [f"{self.key:<13}", *(f"{ratio:5.2f}x" for ratio in self.ratios.values())]
        for seconds in self.seconds.values():
            ours, *peers = seconds
            best = min(peers, key=seconds.__getitem__)
            cells.append(f"{seconds[ours] * 1e6:7.1f}/{seconds[best] * 1e6:<7.1f}{best[0]}")
        cells += [self.note, self.label, *(f"[{name} {ratio:.2f}x]" for name, ratio in self.promising.items())]
        return " ".join([*cells, self.failure and f"FAILED: {self.failure}"]).rstrip()


def drawn(group: str, draw: Draw) -> Row:
    row = GROUPS[group](draw)
    row.name += ": " + ", ".join(draw.arrays)
    return row


def bytes_of(array: torch.Tensor) -> int:
    return array.nbytes if array.layout == torch.strided else array._nnz() * (array.dtype.itemsize + 4)


def first_calls(rows: Sequence[Row]) -> None:
    """Compiles on every core. What fails here fails again when its row is timed, and is reported then."""

    def attempt(call: Call) -> None:
        with suppress(Exception):
            call()

    switched = [row for row in rows if row.ours in row.peers.values()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(attempt, dict.fromkeys(call for row in rows for call in (row.ours, *row.peers.values()))))
        if switched:
            with switched[0].our_scope():
                list(pool.map(attempt, [row.ours for row in switched]))


def check(row: Row, result: Result) -> int:
    """Compares our result with the exact one, and gives the bytes of the inputs and the result."""
    with row.our_scope():
        found = (row.found or row.ours)()
    exact = row.exact().double()
    # A sum that cancels has no useful error relative to itself, so it is measured against one term.
    error = float((found.double() - exact).norm() / exact.norm().clamp(min=1)) if found.shape == exact.shape else 1e9
    result.check(error, TOLERANCES.get(found.dtype, 0) if row.tolerance is None else row.tolerance)
    return sum(map(bytes_of, (*row.inputs, found)))


def race(row: Row, timer: timing.Timer) -> dict[str, float]:
    def one_round() -> dict[str, float]:
        with row.our_scope():
            ours = timer(row.ours)
        with row.their_scope():
            return {"ulpine": ours} | {name: timer(call) for name, call in row.peers.items()}

    first = one_round()
    is_slow = timing.DEVICE == "cuda" and sum(first.values()) > 0.01
    return first if is_slow else timing.medians([first, one_round(), one_round()])


def measure(row: Row, result: Result) -> None:
    result.label, moved = row.name, check(row, result)
    with row.their_scope():
        for call in row.peers.values():
            call()
    if timing.DEVICE == "cuda":
        result.record("device", race(row, timing.device_seconds))

    def back_to_back(call: Call) -> float:
        if timing.DEVICE == "cpu":
            timing.take_over_the_cores(call)
        once = timing.wall_seconds(call)
        return once if once > 2e-3 else timing.wall_seconds(call, min(60, math.ceil(2e-3 / once)))

    result.record("clock", race(row, back_to_back))
    if row.promising and result.worst() < 1:
        for call in row.promising.values():
            call()
        seconds = race(replace(row, peers=row.promising), back_to_back)
        result.promising = {name: seconds[name] / seconds["ulpine"] for name in row.promising}
    result.note = f"{moved / next(iter(result.seconds.values()))['ulpine'] / 1e9:5.0f} GB/s"


def peak_bytes(call: Call) -> int:
    """The most memory that a call adds to what is in use."""
    if timing.DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def high_water() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")
    before = high_water()
    call()
    return high_water() - before


def scaling(seed: str, index: int, result: Result) -> None:
    """One group's row, at a size past the caches and at ten times that."""
    group, usual = list(GROUPS)[index % len(GROUPS)], 2 ** (24 if timing.DEVICE == "cuda" else 22)
    seconds_per_work, memory_per_byte = [], []
    for size in (usual, 10 * usual):
        row = drawn(group, Draw(seed, timing.DEVICE, size))
        result.label, moved = row.name, check(row, result)
        with row.our_scope():
            seconds_per_work.append(timing.device_seconds(row.ours) / (row.work or moved))
            memory_per_byte.append(1 + peak_bytes(row.ours) / moved)
    result.ratios = {
        "time": seconds_per_work[0] / seconds_per_work[1],
        "memory": memory_per_byte[0] / memory_per_byte[1],
    }


def command(seed: str, index: int, result: Result) -> None:
    result.label, seconds, error = time_command(Draw(seed, timing.DEVICE), is_product=index % 2 == 0)
    result.record("clock", seconds)
    result.check(error, TOLERANCES[torch.float32])


# These are slow, so they run only when named.
EXTRA_GROUPS = {"command": command, "scaling": scaling}


def chosen_rows(words: Sequence[str], count: int) -> list[tuple[str, int]]:
    """Each row's group and number. The groups take turns, so that running out of time costs each the same."""
    rows = []
    for word in words or GROUPS:
        parsed = re.fullmatch(r"(\w+)(?:=(\d+)|:(\d+))?", word)
        if not parsed or parsed[1] not in GROUPS | EXTRA_GROUPS:
            raise SystemExit(f"there is no group {word!r}; expected any of {', '.join(GROUPS | EXTRA_GROUPS)}")
        indices = [int(parsed[3])] if parsed[3] else range(int(parsed[2] or count))
        rows += [(parsed[1], index) for index in indices]
    return sorted(rows, key=lambda row: row[1])


def attempted(result: Result, step: Callable[[], object]) -> bool:
    try:
        step()
    except Exception as problem:
        result.failure = f"{type(problem).__name__}: {problem}".splitlines()[0]
        return False
    return True


def sweep(seed: int, chosen: Sequence[tuple[str, int]], size: int | None, deadline: float) -> Iterator[Result]:
    """Draws as many rows as memory holds, compiles them together, and then times each."""
    waiting: list[tuple[Row, Result]] = []

    def draw_row(group: str, row_seed: str, result: Result) -> None:
        waiting.append((drawn(group, Draw(row_seed, timing.DEVICE, size)), result))

    def time_waiting() -> Iterator[Result]:
        if timing.DEVICE == "cuda":
            first_calls([row for row, _ in waiting])
        while waiting and time.monotonic() < deadline:
            row, result = waiting.pop(0)
            attempted(result, partial(measure, row, result))
            yield result

    for group, index in sorted(chosen, key=lambda row: row[0] in EXTRA_GROUPS):
        result, row_seed = Result(f"{group}:{index}"), f"{seed} {group} {index}"
        is_full = timing.DEVICE == "cpu" or torch.cuda.memory_allocated() > torch.cuda.mem_get_info()[1] / 3
        if waiting and (is_full or group in EXTRA_GROUPS):
            yield from time_waiting()
        if time.monotonic() > deadline:
            return
        if group in EXTRA_GROUPS:
            attempted(result, partial(EXTRA_GROUPS[group], row_seed, index, result))
            yield result
        elif not attempted(result, partial(draw_row, group, row_seed, result)):
            yield result
    yield from time_waiting()


def summarise(results: Sequence[Result]) -> None:
    print("row, ratios, our µs/the best peer's and its initial, for each way of timing")
    print(*sorted(results, key=Result.worst), sep="\n")
    groups: dict[str, dict[str, list[float]]] = {}
    for result in results:
        for way, ratio in result.ratios.items():
            groups.setdefault(result.key.split(":")[0], {}).setdefault(way, []).append(ratio)
    for group, ways in groups.items():
        cells = [
            f"{way}: {len(ratios)} rows, mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x"
            for way, ratios in ways.items()
        ]
        print(f"{group:<12}", *cells, sep="   ")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Groups: {', '.join(GROUPS | EXTRA_GROUPS)}.")
    parser.add_argument("groups", nargs="*", help="GROUP, GROUP=ROWS, or GROUP:N for one row again")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=["cuda", "cpu"], default=timing.DEVICE)
    parser.add_argument("--rows", type=int, default=14, help="rows of each group")
    parser.add_argument("--size", type=int, help="elements in each row's largest array; drawn by default")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no row after this long")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch sees no GPU")
    timing.DEVICE, chosen, start = options.device, chosen_rows(options.groups, options.rows), time.monotonic()
    warnings.filterwarnings("ignore", "Sparse (CSR|CSC|invariant)")
    warnings.filterwarnings("ignore", "overflow encountered|Attempting to run cuBLAS")
    results: list[Result] = []
    # An interrupted sweep still reports the rows that it has.
    with suppress(KeyboardInterrupt):
        results.extend(sweep(options.seed, chosen, options.size, start + options.seconds))
    summarise(results)
    print(f"seed {options.seed}: {len(results)} of {len(chosen)} rows in {time.monotonic() - start:.0f} s")
    if options.json:
        options.json.write_text(json.dumps([asdict(result) for result in results], indent=1))
    return int(any(result.failure for result in results))


if __name__ == "__main__":
    sys.exit(main())
