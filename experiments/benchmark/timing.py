"""Times contestants in turns, each library in a process of its own."""

import concurrent.futures
import functools
import math
import multiprocessing
import resource
import statistics
import time
from typing import Any, NamedTuple

import numpy as np

from experiments.benchmark import contestants
from experiments.benchmark.contestants import Case, Run

ROUNDS = 7
ROUND_SECONDS = 0.04
PLAIN = ("float32", "laid_out")
PEERS = ("qwix", "torchao", "torchao_compiled", "mmasim", "compressed_tensors")


class Timing(NamedTuple):
    """Milliseconds for a warm call and for the first, and the process's peak memory in MiB.

    A training step gives its own compile time and memory instead.
    """

    warm: float
    first: float
    peak: float


def label(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def rate(shape: tuple[int, ...], milliseconds: float) -> float:
    """Billions of multiply-adds a second."""
    return math.prod(shape) / milliseconds / 1e6


def _timed(run: Run) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run()
    return 1000 * (time.perf_counter() - start), result


@functools.lru_cache(maxsize=4)
def _prepared(name: str, case: Case) -> tuple[Run, float] | None:
    run = getattr(contestants, name)(case)
    return run and (run, 1000 * getattr(run, "compile_seconds", 0) or _timed(run)[0])


def _round(name: str, case: Case) -> Timing | None:
    if (prepared := _prepared(name, case)) is None:
        return None
    run: Any = prepared[0]
    times: list[float] = []
    while sum(times) < 1000 * ROUND_SECONDS:
        times.append(_timed(run if case.calls == 1 else functools.partial(run, case.calls))[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    warm = statistics.median(times) / case.calls
    return Timing(warm, prepared[1], getattr(run, "mebibytes", peak))


def _once(name: str, case: Case) -> tuple[float, np.ndarray]:
    milliseconds, result = _timed(getattr(contestants, name)(case))
    return milliseconds, np.asarray(result)


class Arena:
    """A fresh process for mxjax and for each peer."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pools = {
            name: concurrent.futures.ProcessPoolExecutor(1, context) for name in ("mxjax", *PEERS)
        }

    def _call(self, function: Any, name: str, case: Case) -> Any:
        pool = self.pools[name if name in PEERS else "mxjax"]
        return pool.submit(function, name, case).result()

    def race(self, case: Case, *names: str, rounds: int = ROUNDS) -> dict[str, Timing]:
        """The best round's median for each contestant that can run the case."""
        cases = {name: case._replace(format="") if name in PLAIN else case for name in names}
        results = [{n: self._call(_round, n, cases[n]) for n in names} for _ in range(rounds)]
        return {name: min(turn[name] for turn in results) for name in names if results[0][name]}

    def once(self, case: Case, name: str) -> tuple[float, np.ndarray]:
        """The milliseconds and the result of a single call."""
        return self._call(_once, name, case)
