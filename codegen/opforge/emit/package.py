"""The last stage: the ops' fragments in, the text of every file of the package out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath

from opforge.emit import handwritten, python, reference, runtime_files
from opforge.emit.fragments import Fragment
from opforge.emit.registration import OpView
from opforge.emit.rendering import banner, render, render_cpp
from opforge.properties.determinism import CallGraph, Pass, Source
from opforge.spec.declarations import Library


def assemble(library: Library, fragments: Sequence[Fragment]) -> dict[str, str]:
    """By path within the package."""
    graph = CallGraph(calls for each in fragments for calls in each.calls)
    ops = {name: view for each in fragments for name, view in each.ops.items()}
    entries = list(reference.entries(library, graph))
    return {
        "__init__.py": render(
            "python/__init__.py.jinja", module=python.Module(library, graph)
        ),
        "REFERENCE.md": render(
            "docs/REFERENCE.md.jinja", library=library.name, entries=entries
        ),
        "py.typed": banner("py.typed", "ops.yaml"),
        ".gitignore": banner(".gitignore", "ops.yaml") + "_build/\n__pycache__/\n",
        **{path: text for each in fragments for path, text in each.files.items()},
        **dict(_glue(library.name, fragments, list(_with_callees(ops, graph)))),
        **dict(_handwritten(library, ops)),
        **runtime_files.needed_by({n for each in fragments for n in each.runtime}),
    }


def _with_callees(ops: dict[str, OpView], graph: CallGraph) -> Iterator[OpView]:
    """An op has atomics, or waits, if anything that it calls does."""
    for name, view in ops.items():
        sources = {cause.source for cause in graph.causes(name, Pass.FORWARD)}
        waits = any(ops[step.op].waits for step in graph.steps(name, Pass.FORWARD))
        yield replace(view, has_atomics=Source.ATOMICS in sources, waits=waits)


def _glue(
    library: str, fragments: Sequence[Fragment], ops: list[OpView]
) -> Iterator[tuple[str, str]]:
    def file(stem: str, **values: object) -> tuple[str, str]:
        template, namespace = f"torch/{stem}.cpp.jinja", f"{library}_formulas"
        text = render_cpp(template, library=library, namespace=namespace, **values)
        return f"csrc/torch/{stem}.cpp", text

    if formulas := [formula for each in fragments for formula in each.formulas]:
        yield file("formulas", kernels=formulas)
    if shapes := [shape for each in fragments for shape in each.shapes]:
        yield file("shapes", ops=shapes)
    if functions := [function for each in fragments for function in each.functions]:
        yield file(
            "tensor_code",
            headers=sorted({header for each in fragments for header in each.headers}),
            callees={c.symbol: c for each in fragments for c in each.callees}.values(),
            functions=functions,
        )
    yield file(
        "library",
        kernel_names=[name for each in fragments for name in each.kernel_names],
        formula_names=[formula.name for formula in formulas],
        shape_names=[shape.name for shape in shapes],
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
