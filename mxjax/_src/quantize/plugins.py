"""Calls the functions that users give as stages, and checks what they return."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def label(stage: object) -> str:
    """What messages and tables call a stage."""
    return stage if isinstance(stage, str) else getattr(stage, "__name__", None) or repr(stage)


def checked_callable(what: str, function: Any) -> Any:
    """`function`, if it can be one of a primitive's parameters."""
    if not callable(function) or isinstance(function, type):
        raise TypeError(
            f"{what} must be a name, a function or a callable object; got {function!r}."
        )
    try:
        hash(function)
    except TypeError:
        raise TypeError(
            f"{what} {label(function)} must be hashable, so that it compiles once. Use a function, "
            "or a frozen dataclass that holds tuples in place of arrays."
        ) from None
    return function


def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Those of a user's function, whose annotations may name what is not imported."""
    try:
        return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
    except TypeError, ValueError:  # It has no signature.
        return {}


def takes_key(function: Callable[..., Any]) -> bool:
    """Whether a function has a parameter `key`, unless its attribute `stochastic` is false."""
    return "key" in parameters(function) and getattr(function, "stochastic", True)


def call(
    what: str, function: Callable[..., Any], shape: tuple[int, ...], *args: Any, key: Any = None
) -> Array:
    """A user's function on JAX's usual types. It must return floats of `shape`."""
    with jax.enable_x64(False):
        result = function(*args, **({} if key is None else {"key": key}))
        return checked_result(what, function, result, shape)


def checked_result(what: str, function: Any, result: Any, shape: tuple[int, ...]) -> Array:
    """A function's result as float32, or as a mask if it is a gradient."""
    dtype = getattr(result, "dtype", None)
    mask = what == "gradient" and dtype == jnp.bool_
    if dtype is None or not (mask or jnp.issubdtype(dtype, jnp.floating)):
        found = type(result).__name__ if dtype is None else dtype
        raise TypeError(
            f"The {what} {label(function)} must return an array of floats; got {found}."
        )
    if result.shape != shape:
        raise ValueError(
            f"The {what} {label(function)} must return shape {shape}; got {result.shape}."
        )
    return jnp.asarray(result, None if mask else jnp.float32)
