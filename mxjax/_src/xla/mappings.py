"""Keeps calls on ever new shapes within Linux's limit on a process's memory mappings.

Each program that is compiled for a CPU holds from three to several hundred of them, JAX keeps
thousands of programs, and a process that runs out is killed.
"""

import gc
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

MAPS, LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
MOST_ROOM = 65530  # The usual limit. A higher one would only let programs fill the memory.
MOST_PER_CALL = 512  # What the kernels of one primitive call are taken to need.

_OURS = weakref.WeakSet[Any]()


def disposable_jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` for eager calls. Its programs, and their gradients, are the first to be dropped."""
    _OURS.add(jitted := jax.jit(function, **options))
    return jitted


def count() -> int:
    """How many mappings this process has."""
    return MAPS.read_bytes().count(b"\n")


class Budget:
    """Drops compiled programs each time that half of the room for mappings has been taken."""

    def __init__(self) -> None:
        self._held = 0  # The mappings that were left when programs were last dropped.
        self._unchecked = 0  # Counting takes milliseconds, so this many calls go without.

    def spend(self) -> None:
        """Makes room for one more primitive call that is about to be compiled."""
        self._unchecked -= 1
        if self._unchecked > 0 or not LIMIT.exists():
            return
        limit = int(LIMIT.read_text())
        room = min(limit - self._held, MOST_ROOM)
        if (now := count()) > self._held + room // 2:
            now = self._held = _release(enough=self._held + room // 4)
        self._held = min(self._held, now)
        self._unchecked = min(limit - now, MOST_ROOM) // MOST_PER_CALL


def _release(enough: int) -> int:
    """Drops our programs, and all of JAX's if more than `enough` mappings remain. Counts anew."""
    for jitted in list(_OURS):
        jitted.clear_cache()
    if count() > enough:
        jax.clear_caches()
        gc.collect()
    return count()


BUDGET = Budget()
