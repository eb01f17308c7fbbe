"""One matrix, against GPTQ as its paper gives it, in NumPy."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import mxjax as mx
from mxjax.ptq import Settings, moments
from mxjax.ptq.fitting import fit
from tests.ptq.support import correlated
from tests.support import assert_same_bits, normal, quick_if

W, X = normal(64, 64), correlated(256, 64)
FORMATS = ["nvfp4", quick_if(False, "mxfp4")]
PLAIN = Settings(correction=0.5, damping=0.01, shrinkage=0)


def short(x):
    return x.astype(ml_dtypes.bfloat16).astype(float)


def fitted(quantizer, x=X, y=None, w=W, settings=PLAIN, **options):
    y = x if y is None else y
    total = moments.accumulate_rows(moments.Moments.zeros(len(w), y.shape[1]), x, y)
    quantizer = quantizer if isinstance(quantizer, mx.Quantizer) else mx.Quantizer(quantizer)
    return fit("w", jnp.asarray(w), total, quantizer, settings, **options)


def values(q):
    return np.asarray(mx.dequantize(q), float)


def textbook(target, hessian, order, steps):
    """Frantar and others' algorithm 1, with the inverse's Cholesky factor, under given scales."""
    grid = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    w, steps = target[order], steps[order]
    upper = np.linalg.cholesky(np.linalg.inv(hessian[order][:, order])).T
    for j in range(len(w)):
        nearest = grid[abs(abs(w[j] / steps[j])[:, None] - grid).argmin(1)]
        q = np.sign(w[j]) * nearest * steps[j]
        w[j + 1 :] -= np.outer(upper[j, j + 1 :], (w[j] - q) / upper[j, j])
        w[j] = q
    return w[np.argsort(order)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("format", FORMATS)
def test_the_sweep_is_gptq_toward_the_corrected_target(format, seed):
    original = correlated(256, 64, seed)
    x = original + 0.1 * correlated(256, 64, seed + 9)[:, ::-1]
    q = fitted(format, x, original).weights
    x, original = short(x), short(original)
    energy = (x * x).sum(0)
    hessian = x.T @ x + 0.01 * energy.mean() * np.eye(64)
    target = W + 0.5 * np.linalg.solve(hessian, x.T @ (original - x) @ W)
    blocks = energy.reshape(-1, 16).sum(1).repeat(16) * (format == "nvfp4")
    steps = np.repeat(np.asarray(q.scale_values), q.format.block, 0) * float(q.tensor_scale or 1)
    expected = textbook(target, hessian, np.lexsort((-energy, -blocks)), steps)
    # A value next to a tie may go either way in float32, and takes the rest of its column along.
    assert np.isclose(values(q), expected, rtol=1e-5).all(0).sum() >= 63


OTHERS = {
    "nf4": "nf4",
    "tiles": mx.Format("e2m1", (16, 32), "e4m3", True),
    "channels": mx.Quantizer("fp8_e4m3", per_row=True),
    "static": mx.Quantizer("nvfp4", "four_over_six", tensor_scale=0.01),
    "prescale": mx.Quantizer("mxint8", prescale=0.75),
    "own": mx.Quantizer("mxfp4", lambda x, _: abs(x).max(-1) / 5, lambda x, _: jnp.round(x)),
}


@pytest.mark.parametrize("quantizer", [quick_if(False, OTHERS[name]) for name in OTHERS], ids=str)
def test_every_format_gains_on_other_inputs(quantizer):
    w, x, other = W[:56], X[:, :56], correlated(256, 64, 5)[:, :56]  # The last block is ragged.
    ours, plain = fitted(quantizer, x, w=w).weights, mx.quantize(w, quantizer, 0)
    assert (ours.format, ours.shape, ours.axis) == (plain.format, plain.shape, plain.axis)
    errors = [np.square(other @ (values(q) - w)).sum() for q in (ours, plain)]
    assert errors[0] < 0.4 * errors[1]


def test_strips_make_up_the_hessian(monkeypatch):
    monkeypatch.setattr(moments, "STRIP", 25)
    total = moments.accumulate_rows(moments.Moments.zeros(64), correlated(300, 64))
    x = short(correlated(300, 64))
    assert (len(total.strips), total.tokens) == (3, 300)
    np.testing.assert_allclose(total.hessian, x.T @ x, atol=0.01)


def spoilt(x, value):
    x = x.copy()
    x[3, 5] = value
    return x


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("x", "note"),
    [
        (X[:1], None),
        (np.ones_like(X), None),
        (X * (np.arange(64) % 2), None),
        (X * 1e-30, None),
        (X * 0, "saw no token"),
        (X * 1e25, "Hessian is not finite"),
        (X * np.nan, "256 tokens were not finite"),
        (spoilt(X, np.inf), "1 tokens were not finite"),
    ],
    ids=["one", "equal", "dead", "tiny", "zero", "huge", "nan", "inf"],
)
def test_no_hessian_spoils_the_weights(format, x, note):
    result = fitted(format, x.astype(np.float32), settings=Settings())
    assert result.note is None if note is None else note in result.note
    assert np.linalg.norm(values(result.weights) - W) < 0.2 * np.linalg.norm(W)


def test_a_token_that_is_not_finite_counts_as_padding():
    padded = X * (np.arange(256) != 3)[:, None]
    assert_same_bits(fitted("nvfp4", spoilt(X, np.nan)).weights, fitted("nvfp4", padded).weights)


def test_damping_grows_until_the_hessian_has_a_factor():
    total = moments.accumulate_rows(moments.Moments.zeros(64, 64), X, X)
    bent = total.hessian - 0.05 * jnp.diagonal(total.hessian).mean() * jnp.eye(64)
    result = fit("w", W, total._replace(strips=(bent,), cross=bent), mx.Quantizer("nvfp4"), PLAIN)
    assert "damping of 0.1" in result.note and np.isfinite(values(result.weights)).all()


@pytest.mark.parametrize("format", FORMATS)
def test_weights_at_the_edges(format):
    assert not values(fitted(format, w=W * 0).weights).any()
    with pytest.raises(ValueError, match="NaN or infinity"):
        fitted(format, w=spoilt(W, np.nan))


@pytest.mark.parametrize("wrong", [{"correction": 2}, {"damping": 0}, {"shrinkage": np.nan}])
def test_settings_are_checked(wrong):
    with pytest.raises(ValueError, match="must be"):
        Settings(**wrong)
