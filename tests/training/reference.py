"""The published recipes in NumPy float64, from their descriptions. Nothing here uses mxjax.

An operand's quantiser is a function of a matrix, blocked along its rows, and of `noise`, which maps
an array to as many uniform numbers.
"""

import numpy as np

from tests import reference

GRIDS = {name: np.array(reference.grid(name), float) for name in ("e2m1", "e4m3")}
ENGINE_SIGNS = np.array([1 if c == "+" else -1 for c in "+++-+------+-+--"])


def stored(x):
    """Tensors are float32 between steps. Transforms of quantised values often land on ties."""
    return np.asarray(x, np.float32).astype(float)


def pad(x, rows, columns):
    return np.pad(x, [(0, -x.shape[0] % rows), (0, -x.shape[1] % columns)])


def sylvester(size):
    return np.array([[(-1) ** bin(i & j).count("1") for j in range(size)] for i in range(size)])


def hadamard(x, size, signs=1):
    x = pad(x, 1, size)
    sums = stored((x.reshape(-1, size) * signs) @ sylvester(size))
    return stored(sums * stored(size**-0.5)).reshape(x.shape)


def to_grid(v, element, noise=None):
    grid = GRIDS[element]
    magnitude = np.minimum(abs(v), grid[-1])
    low = np.minimum(np.searchsorted(grid, magnitude, "right") - 1, len(grid) - 2)
    position = (magnitude - grid[low]) / (grid[low + 1] - grid[low])
    tie = (position == 0.5) & (low % 2 == 1)
    up = (position > 0.5) | tie if noise is None else position + noise(v) >= 1
    return np.sign(v) * grid[low + up]


def blocks(x, size, tiled=False):
    """A view `[rows, within, columns, within]`, and the way back."""
    height = size if tiled else 1
    padded = pad(x, height, size)
    view = padded.reshape(-1, height, padded.shape[1] // size, size)
    return view, lambda v: v.reshape(padded.shape)[: x.shape[0], : x.shape[1]]


def over_blocks(function, view):
    return function(view, axis=(1, 3), keepdims=True)


def mx(element, rule, tiled=False, stochastic=False, prescale=1):
    def scale(view):
        largest = np.maximum(over_blocks(np.max, abs(view)), 2.0**-100)
        top = GRIDS[element][-1]
        exponent = {
            "floor": np.floor(np.log2(largest)) - np.floor(np.log2(top)),
            "even": np.floor(np.log2(largest * 2 / 1.75)) - 2,
            "rceil": np.ceil(np.log2(largest / top)),
            "quest": np.floor(np.log2(2.92247856 / 6 * over_blocks(np.std, view) + 1e-8)),
        }
        return 2.0 ** exponent[rule]

    def quantise(x, noise=None):
        view, back = blocks(x, 32, tiled)
        elements = to_grid(
            stored(prescale * view / scale(view)), element, noise if stochastic else None
        )
        return back(elements * scale(view) / prescale)

    def inside(x):
        view, back = blocks(x, 32)
        return back(abs(view) / scale(view) < 6)

    quantise.inside = inside
    return quantise


def nv(tiled=False, stochastic=False, four_over_six=False, eden=False):
    target = 6 / (0.93 * 17 / 16) if eden else 6

    def quantise(x, noise=None):
        view, back = blocks(x, 16, tiled)
        g = float(np.float32(abs(x).max() / (target * (256 if four_over_six or eden else 448))))

        def attempt(share):
            b = to_grid(share * over_blocks(np.max, abs(view)) / (target * g), "e4m3")
            u = np.divide(view, b * g, out=np.zeros_like(view), where=b > 0)
            return b, u, to_grid(u, "e2m1", noise if stochastic else None)

        b, u, q = attempt(1)
        if four_over_six:
            b4, _, q4 = attempt(1.5)
            six, four = (over_blocks(np.sum, (view - v * g) ** 2) for v in (b * q, b4 * q4))
            b, q = np.where(four < six, b4, b), np.where(four < six, q4, q)
        if eden:
            above, below = ((u * t).reshape(-1, 128).sum(1) for t in (u, q))
            stretch = np.divide(above, below, out=np.ones_like(above), where=below > 0)
            b = to_grid(b * np.repeat(stretch, 8).reshape(b.shape), "e4m3", noise)
        return stored(back(q * b * g))

    return quantise


def fp8(tiled=False):
    def quantise(x, noise=None):
        view, back = blocks(x, 128, tiled)
        scale = stored(over_blocks(np.max, abs(view)) / 448)
        return stored(back(to_grid(view / scale, "e4m3") * scale))

    return quantise


def same(x, noise=None):
    return x


def both(quantiser, transform=None):
    return quantiser, quantiser, transform


def quartet(stochastic):
    backward = both(mx("e2m1", "floor", stochastic=stochastic, prescale=0.75), (32, "random"))
    return both(mx("e2m1", "quest"), (32, 1)), backward, backward, "requantised"


EVEN, EVEN_TILES = mx("e2m1", "even"), mx("e2m1", "even", tiled=True)

# Forward, dgrad and wgrad as (left, right, transform); and the source of the backward operands.
RECIPES = {
    "ocp": (*[both(mx("e4m3", "floor"))] * 3, "original"),
    "mxfp8": (*[both(mx("e4m3", "rceil"))] * 3, "original"),
    "deepseek": (*[(fp8(), fp8(tiled=True), None)] * 2, both(fp8()), "requantised"),
    "qat": ((same, mx("e2m1", "floor"), None), both(same), both(same), "requantised"),
    "nvfp4": (
        (nv(), nv(tiled=True), None),
        (nv(stochastic=True), nv(tiled=True), None),
        (nv(), nv(stochastic=True), (16, ENGINE_SIGNS)),
        "original",
    ),
    "mxfp4_amd": (*[(EVEN, EVEN_TILES, None)] * 2, both(EVEN, (16, 1)), "original"),
    "mxfp4_tseng": (
        both(same),
        *[both(mx("e2m1", "floor", stochastic=True, prescale=0.75), (64, "random"))] * 2,
        "original",
    ),
    "quartet": quartet(stochastic=False),
    "quartet_first_draft": quartet(stochastic=True),
    "quartet2": (
        both(nv(four_over_six=True)),
        *[both(nv(eden=True), (128, "random"))] * 2,
        "requantised",
    ),
    "tetrajet": (
        both(mx("e2m1", "rceil")),
        *[both(mx("e2m1", "rceil", stochastic=True))] * 2,
        "requantised",
    ),
}


def three_products(name, x, w, dy, noise, signs):
    """`noise(matmul, side)` and `signs(matmul, size)` supply the randomness of matmuls 0 to 2."""
    *matmuls, source = RECIPES[name]
    x, w, dy = (np.asarray(t, float) for t in (x, w.T, dy))
    features = x.shape[1]

    def operands(index, a, b):
        *quantisers, transform = matmuls[index]
        if transform is not None:
            size, given = transform
            flips = signs(index, size) if isinstance(given, str) else given
            a, b = hadamard(a, size, flips), hadamard(b, size, flips)
        return (a, b), [quantisers[i](t, noise(index, i)) for i, t in enumerate((a, b))]

    rotated, (xq, wq) = operands(0, x, w)
    if source == "requantised":
        x, w = xq, wq
    gradients = [a @ b.T for _, (a, b) in (operands(1, dy, w.T), operands(2, x.T, dy.T))]
    dx, dw = gradients[0], gradients[1].T
    if matmuls[0][2] is not None:
        masks = map(matmuls[0][0].inside, rotated)
        dx, dw = (hadamard(g * m, 32)[:, :features] for g, m in zip((dx, dw), masks, strict=True))
    return xq @ wq.T, dx, dw.T
