"""The last stage: the ops' fragments in, the text of every file of the package out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from opforge.emit import handwritten, python, reference, runtime_files
from opforge.emit.fragments import Fragment
from opforge.emit.registration import OpView
from opforge.emit.rendering import banner, render, render_cpp
from opforge.properties.determinism import CallGraph, Pass, Source
from opforge.spec.declarations import Library


def assemble(library: Library, whole: Fragment) -> dict[str, str]:
    """By path within the package. `whole` holds the fragments of all its ops."""
    name, graph = library.name, CallGraph(whole.calls)
    module = python.Module(library, graph)
    entries = list(reference.entries(library, graph))
    scripts = ["__init__.py", "__main__.py"] if module.replaced else ["__init__.py"]
    return {
        **{name: render(f"python/{name}.jinja", module=module) for name in scripts},
        "REFERENCE.md": render(
            "docs/REFERENCE.md.jinja", library=name, entries=entries
        ),
        "py.typed": banner("py.typed", "ops.yaml"),
        ".gitignore": banner(".gitignore", "ops.yaml") + "_build/\n__pycache__/\n",
        **whole.files,
        **dict(glue(name, whole, list(_with_callees(whole.ops, graph)))),
        **dict(_handwritten(library, whole.ops)),
        **runtime_files.needed_by(set(whole.runtime)),
    }


def _with_callees(ops: dict[str, OpView], graph: CallGraph) -> Iterator[OpView]:
    """An op has atomics, draws or waits if anything that it calls does."""
    for name, view in ops.items():
        sources = {cause.source for cause in graph.causes(name, Pass.FORWARD)}
        waits = any(ops[step.op].waits for step in graph.steps(name, Pass.FORWARD))
        has_atomics, draws = Source.ATOMICS in sources, Source.GENERATOR in sources
        yield replace(view, has_atomics=has_atomics, draws=draws, waits=waits)


def glue(library: str, whole: Fragment, ops: list[OpView]) -> Iterator[tuple[str, str]]:
    """The files that all the ops share."""

    def file(stem: str, **values: object) -> tuple[str, str]:
        template, namespace = f"torch/{stem}.cpp.jinja", f"{library}_formulas"
        text = render_cpp(template, library=library, namespace=namespace, **values)
        return f"csrc/torch/{stem}.cpp", text

    if whole.formulas:
        yield file("formulas", kernels=whole.formulas)
    if whole.shapes:
        yield file("shapes", ops=whole.shapes)
    if functions := whole.functions:
        headers, callees = sorted(set(whole.headers)), whole.callees.values()
        yield file("tensor_code", headers=headers, callees=callees, functions=functions)
    yield file(
        "library",
        kernel_names=whole.kernel_names,
        formula_names=[formula.name for formula in whole.formulas],
        shape_names=[shape.name for shape in whole.shapes],
        tensor_code_names=[function.name for function in functions],
        ops=ops,
    )


def _handwritten(library: Library, ops: dict[str, OpView]) -> Iterator[tuple[str, str]]:
    """These are not laid out, so that the compiler's lines are the author's."""
    sources = handwritten.Sources()
    for op in library.ops:
        for kernel in op.handwritten:
            sources.add(kernel, ops[op.name].handwritten[kernel.device])
    for path, source in sources.by_path.items():
        namespace = f"{library.name}_{PurePath(path).parts[2]}"
        text = render("torch/handwritten.cpp.jinja", namespace=namespace, source=source)
        yield path, text
