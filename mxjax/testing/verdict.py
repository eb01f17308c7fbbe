"""What a check found, and where in an array the errors lie."""

import dataclasses

import numpy as np

UNKNOWN = "unknown"
MAP_SIZE = 16, 64


@dataclasses.dataclass(frozen=True, eq=False)
class Verdict:
    """The outcome of `explain` or `explain_quantized`. Printing it gives the report.

    Attributes:
        cause: `None` if the result is right; the mistake that would give it, such as
            `"swapped nibbles in b"`; or `"unknown"`.
        wrong: For each output, whether it is wrong.
        report: The findings, in a few lines.
        slack: For a right matmul, the median bound over the outputs' root mean square.
    """

    cause: str | None
    wrong: np.ndarray = dataclasses.field(repr=False)
    report: str = dataclasses.field(repr=False)
    slack: float = dataclasses.field(default=0.0, repr=False)

    def __str__(self) -> str:
        return self.report

    def require(self) -> None:
        """Raises an `AssertionError` with the report, unless the result is right."""
        __tracebackhide__ = True
        if self.cause is not None:
            raise AssertionError(self.report)


def error_map(wrong: np.ndarray) -> str:
    """Which rows and columns hold errors, and a map of them over the last two axes."""
    wrong = np.atleast_2d(wrong)
    stack = wrong.reshape(-1, *wrong.shape[-2:])
    matrices, rows, columns = (_indices(stack.max(axes)) for axes in [(1, 2), (0, 2), (0, 1)])
    lines = [f"Matrices: {matrices}."] * (len(stack) > 1) + [f"Rows: {rows}. Columns: {columns}."]
    # Cells are powers of two, as a kernel's tiles are.
    height, width = (
        1 << ((n - 1) // most).bit_length()
        for n, most in zip(wrong.shape[-2:], MAP_SIZE, strict=True)
    )
    lines.append(f"Each cell is {height} x {width}: # is mostly wrong, + partly, and . right.")
    share = stack.max(0)
    for top in range(0, share.shape[0], height):
        band = share[top : top + height].mean(0)
        cells = [band[left : left + width].mean() for left in range(0, len(band), width)]
        lines.append("".join("#" if cell > 0.5 else "+" if cell else "." for cell in cells))
    return "\n".join(lines)


def _indices(marked: np.ndarray) -> str:
    """The marked indices as ranges, within their period if they have one."""
    if marked.all():
        return "all"
    for period in (2**n for n in range(1, (len(marked) // 2).bit_length())):
        if np.array_equal(marked, np.resize(marked[:period], len(marked))):
            return f"{_indices(marked[:period])} of every {period}"
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2)
    runs = [f"{start}" if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in edges]
    return ", ".join(runs[:8]) + (f" and {len(runs) - 8} more runs" if runs[8:] else "")
