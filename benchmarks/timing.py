"""Times rivals in turn, and prints the rows."""

import statistics
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from functools import cache

import torch

import ulpine.torch

Rivals = Mapping[str, Callable[[], object]]
Timer = Callable[[Callable[[], object]], float]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def wait() -> None:
    """Waits for every stream of the GPU, whichever library owns it."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()


@cache
def _larger_than_the_cache() -> torch.Tensor:
    return torch.empty(256 << 20, dtype=torch.uint8, device="cuda")


def device_seconds(call: Callable[[], object], calls: int = 3) -> float:
    """The median time of a call by device events, from a flushed L2 cache. Its work must be on the default stream."""
    if DEVICE == "cpu":
        return wall_seconds(call, calls)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
    for start, end in events:
        # The flush also gives the host a head start, so that launching is not timed.
        _larger_than_the_cache().zero_()
        start.record()
        call()
        end.record()
    wait()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3


def wall_seconds(call: Callable[[], object], calls: int = 1) -> float:
    """The mean time of back-to-back calls, which is the host's or the device's, whichever is longer."""
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    wait()
    return (time.perf_counter() - start) / calls


def take_over_the_cores(call: Callable[[], object]) -> None:
    """Waits for the last rival's threads to stop spinning, then warms up `call`, since idle cores start slowly."""
    for _ in range(40):
        before = time.process_time()
        time.sleep(0.012)
        if time.process_time() - before < 0.001:
            break
    warm = time.monotonic() + 0.02
    while time.monotonic() < warm:
        call()


def race(rivals: Rivals, timer: Timer, rounds: int = 3) -> dict[str, float]:
    """Each rival's median seconds. After a warm-up they take turns, since a card slows as it heats."""
    for call in rivals.values():
        call()
    return medians([{name: timer(call) for name, call in rivals.items()} for _ in range(rounds)])


def race_the_switch(call: Callable[[], object], timer: Timer, rounds: int) -> dict[str, float]:
    """`race` between `call` with the switch on and off. Changing the switch is not timed."""

    def one_round() -> dict[str, float]:
        with ulpine.torch.enabled(devices=[DEVICE]):
            ours = timer(call)
        return {"ulpine": ours, "pytorch": timer(call)}

    one_round()
    return medians([one_round() for _ in range(rounds)])


def medians(rounds: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.median(times[name] for times in rounds) for name in rounds[0]}


def error(found: torch.Tensor, exact: torch.Tensor) -> float:
    """The error in norm."""
    return float((found.double() - exact).norm() / exact.norm())


def report(label: str, seconds: Mapping[str, float], unit: str = "ms", note: str = "") -> None:
    """Prints one row. The first rival is Ulpine, and each other has the speed-up over it in brackets."""
    scale, (ours, *others) = {"ms": 1e3, "µs": 1e6}[unit], seconds
    cells = [f"{name} {seconds[name] * scale:.4g} ({seconds[name] / seconds[ours]:.2f}x)" for name in others]
    print(f"{label:<30} {unit}: {ours} {seconds[ours] * scale:<7.4g}", *cells, note, sep="  ", flush=True)


def run_groups(groups: Mapping[str, Callable[[], None]], chosen: Iterable[str]) -> int:
    """Runs the chosen groups, or all. One that fails does not stop the rest, but makes the exit code 1."""
    names = list(chosen) or list(groups)
    if unknown := [name for name in names if name not in groups]:
        raise SystemExit(f"there is no group {unknown[0]!r}; expected any of {', '.join(groups)}")
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'the CPU'}")
    failures = 0
    for name in names:
        print(f"# {name}: {groups[name].__doc__}", flush=True)
        try:
            groups[name]()
        except Exception:
            traceback.print_exc()
            failures += 1
    return min(failures, 1)
