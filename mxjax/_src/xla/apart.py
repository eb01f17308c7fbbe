"""Has XLA optimise a function once, as a module of its own, and copy the result to each call."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.experimental.scheduling_groups import xla_metadata_call
from jax.extend.mlir import ir
from jax.interpreters import mlir


def on_one_device(module: mlir.ModuleContext) -> bool:
    """A function that is optimised apart is not partitioned, and an export may be sharded later."""
    single = isinstance(axes := module.axis_context, mlir.ShardingContext) and axes.num_devices == 1
    return single and not module.lowering_parameters.for_export


def lower_apart(name: str, function: Callable[..., Any], context: Any, args: Sequence[Any]) -> Any:
    """For a primitive's lowering, which JAX reuses for equal calls."""
    call = xla_metadata_call(function, inlineable="false", compilation_unit=name)
    results = mlir.lower_fun(call)(context, *args)
    lowering = ir.InsertionPoint.current.block.owner
    _forget_sources(lowering, context.module_context.symbol_table, set())
    return results


def _forget_sources(function: Any, functions: ir.SymbolTable, done: set[str]) -> None:
    """Takes the tracebacks out of a function and all that it calls.

    In jaxlib 0.10 the new module lacks the table that they point into, and compiling can hang.
    """

    def visit(operation: Any) -> ir.WalkResult:
        operation.location = ir.Location.unknown()
        callee = operation.name == "func.call" and operation.attributes["callee"].value
        if callee and callee not in done:
            done.add(callee)
            _forget_sources(functions[callee], functions, done)
        return ir.WalkResult.ADVANCE

    function.operation.walk(visit)
