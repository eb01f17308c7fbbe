"""The reference is current, and every public name has the docstring that it needs."""

import ast
import builtins
import doctest
import functools
import importlib
import inspect
import os
import re
from pathlib import Path

import pytest

import mxjax
from docs import write_api
from docs.write_api import is_function, members, public, source
from tests.models import folders

MODULES = [importlib.import_module(name) for page in write_api.PAGES.values() for name in page]
ENTRIES = {
    f"{module.__name__}.{name}": x
    for module in MODULES
    for name, x in public(module).items()
    if inspect.isclass(x) or is_function(x)
}
# Users get these from a function, whose example shows them.
RESULTS = {"Checkpoint", "Location", "Packed", "QuantizationError", "Report", "Score"}
RESULTS |= {"Sensitivity", "Streamed", "Table", "Unexplained", "Verdict"}


@pytest.mark.parametrize("name", write_api.PAGES)
def test_the_reference_is_current(name):
    stored, text = (write_api.FOLDER / f"{name}.md").read_text("utf-8"), write_api.page(name)
    if name == "linen" and write_api.FLAX_NOTE not in stored:
        stored, text = (re.sub(r"(?s)```text.*?```|Flax [\d.]+", "", x) for x in (stored, text))
    assert stored == text, "Run: python docs/write_api.py"


def test_every_module_has_its_page():
    modules = {name for name in mxjax.__all__ if inspect.ismodule(getattr(mxjax, name))}
    assert set(write_api.PAGES) == {"mxjax", *modules, *mxjax._LAZY}
    assert {path.stem for path in write_api.FOLDER.iterdir()} == set(write_api.PAGES)


def test_layers_show_their_arguments():
    for name, arguments in {"nnx": "in_features|recipe", "linen": "features|recipe"}.items():
        text = write_api.page(name)
        assert not re.search(r"^\w+\(\s*\*args", text, re.M)
        assert all(re.search(rf"^    {x}\b", text, re.M) for x in arguments.split("|"))


@functools.cache
def steps(function):
    """Whether a function has a `raise`, and which of the package's functions it calls, uncaught."""
    nodes, names = list(ast.walk(source(function))), inspect.unwrap(function).__globals__
    tried = [step for x in nodes if isinstance(x, ast.Try) and x.handlers for step in x.body]
    caught = {x for step in tried for x in ast.walk(step)}
    nodes = [x for x in nodes if x not in caught]
    called = [names.get(getattr(x.func, "id", None)) for x in nodes if isinstance(x, ast.Call)]
    ours = [x for x in called if is_function(x) and x.__module__.startswith("mxjax")]
    raises = any(isinstance(x, ast.Raise) and isinstance(x.exc, ast.Call) for x in nodes)
    return raises, [x for x in ours if "<" not in x.__qualname__]


def can_raise(functions):
    queue = list(functions)
    for function in queue:
        queue += [x for x in dict.fromkeys(steps(function)[1]) if x not in queue]
    return any(steps(function)[0] for function in queue)


def undefined(docstring):
    """The names that a docstring's examples use, but neither import nor assign."""
    code = "".join(example.source for example in doctest.DocTestParser().get_examples(docstring))
    used, bound = set(), set(vars(builtins))
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        for field in ("asname", "name", "arg"):
            bound.add(str(getattr(node, field, "")).partition(".")[0])
    return sorted(used - bound)


def gaps(x, needs_example):
    """What the docstring of a function, a class or a property lacks."""
    text, runs = x.__doc__ or "", []
    if is_function(x):
        runs = [x]
        result = inspect.signature(x).return_annotation
        if result not in (None, "None") and not re.search(r"\b(Returns|Yields)\b", text):
            yield "what it returns"
    elif inspect.isclass(x):
        written = [getattr(node, "name", None) for node in source(x).body]
        runs = [vars(x)[name] for name in ("__init__", "__post_init__") if name in written]
    if not text:
        yield "any text"
    if can_raise(runs) and "Raises" not in text:
        yield "what it raises"
    if needs_example and ">>>" not in text:
        yield "an example"
    yield from (f"an import of {name}" for name in undefined(text))


def test_docstrings_say_what_is_returned_and_raised_and_have_examples():
    found = {module.__name__: undefined(module.__doc__) for module in MODULES}
    for name, x in ENTRIES.items():
        found[name] = list(gaps(x, needs_example=x.__name__ not in RESULTS))
        for key, member in members(x).items() if inspect.isclass(x) else ():
            found[f"{name}.{key}"] = list(gaps(member, needs_example=False))
    lacking = [f"{name} lacks {', '.join(parts)}" for name, parts in found.items() if parts]
    assert not lacking, "\n".join(lacking)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("standard_promotion")
def test_examples_that_need_a_download_or_a_card_run_on_stand_ins(tmp_path, monkeypatch):
    from tests.probe import devices, session  # Without Triton, this skips the test.

    monkeypatch.chdir(tmp_path)
    Path("HuggingFaceTB").mkdir()
    config = folders.LLAMA | {"vocab_size": 3000, "max_position_embeddings": 512}
    folders.write(Path("HuggingFaceTB/SmolLM2-135M"), config | {"num_hidden_layers": 1})
    Path("text.txt").write_text("Some text to calibrate on. " * 640)
    session.record("hopper", devices.tiles(lambda job: "hopper"), only="e5m2 e5m2")
    os.renames("capture.zip", "probes/capture.zip")
    skipped = {name: x.__doc__ for name, x in ENTRIES.items() if "+SKIP" in x.__doc__}
    assert len(skipped) == 6
    for name, text in skipped.items():
        test = doctest.DocTestParser().get_doctest(text.replace("+SKIP", "-SKIP"), {}, name, "", 0)
        assert doctest.DocTestRunner().run(test).failed == 0


def test_a_recipe_shows_a_built_in_device_by_name():
    recipe = mxjax.recipes.mxfp4_amd(hardware="gfx950")
    assert "hardware='gfx950'" in repr(recipe) and eval(repr(recipe), dict(vars(mxjax))) == recipe


def test_gaps_are_found():
    assert undefined(">>> import jax.numpy\n>>> [np.ones(n) for n in jax.numpy.r_[1]]") == ["np"]
    helper = mxjax.isa.instruction.mode  # It raises through another function.
    assert list(gaps(helper, True)) == ["what it returns", "what it raises", "an example"]
