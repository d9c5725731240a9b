"""Writes the rules that ninja builds a package by.

The result is a glue library, and one library of CPU kernels for each instruction set.
The latter share a soname, so the glue binds to whichever has been loaded before it.
Being apart, they cannot lend each other an inline function with wider instructions.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from . import toolchain
from .package import Package

_COMPILE = "$flags -MD -MF $out.d -c $in -o $out"
_LINK = "$in $flags -o $out"


@dataclass(frozen=True)
class Manifest:
    package: Package
    capabilities: Sequence[str]
    cuda: bool

    def units(self) -> dict[str, bytes]:
        """Two sources of the build's own, which save parsing torch's headers again.

        One joins the files of the torch runtime. The other is precompiled, and saves
        each op's CPU kernels two seconds.
        """
        includes = {
            "runtime.cpp": self.package.named("runtime/torch/", ".cpp"),
            "kernels.h": ["runtime/cpu/pointwise.h", "runtime/cpu/stage.h"],
        }
        return {
            name: "".join(f'#include "{file}"\n' for file in files).encode()
            for name, files in includes.items()
        }

    def text(self) -> str:
        return "\n".join([*self._rules(), *self._edges(), ""])

    def _rules(self) -> Iterator[str]:
        host = toolchain.host_identity()
        yield from _rule("cxx", toolchain.host_compiler(), _COMPILE, host)
        yield from _rule("link", toolchain.linker(cuda=False), _LINK, host)
        yield from _rule("link_glue", toolchain.linker(self.cuda), _LINK, host)
        if self.cuda:
            nvcc = [*toolchain.device_compiler(), "-Isrc"]
            yield from _rule("nvcc", nvcc, _COMPILE, toolchain.device_identity())

    def _edges(self) -> Iterator[str]:
        named, libraries = self.package.named, toolchain.torch_libraries()
        core = named("runtime/core/", ".cpp")

        # The slowest file comes first, so that no core waits for it at the end.
        glue = dict.fromkeys(["runtime.cpp", *named("torch/", ".cpp"), *core], "cxx")
        if self.cuda:
            kernels = [*named("cuda/", ".cu"), *named("runtime/", ".cu")]
            glue |= dict.fromkeys(kernels, "nvcc")
            glue |= dict.fromkeys(named("runtime/cuda/", ".cpp"), "cxx")
        for source, rule in glue.items():
            yield from _edge(rule, f"glue/{source}.o", f"src/{source}", [], source)
        foreign = dict(self._handwritten())
        for source, flags in foreign.items():
            rule = "nvcc" if source.endswith(".cu") else "cxx"
            yield from _edge(rule, f"glue/{source}.o", f"src/{source}", flags, source)

        soname = f"-Wl,-soname,lib{self.package.name}_kernels.so"
        for capability in self.capabilities:
            folder, flags = capability.lower(), toolchain.capability_flags(capability)
            header = f"{folder}/kernels.h"
            yield from _edge("cxx", f"{header}.gch", "src/kernels.h", flags, "headers")
            sources = [*named("cpu/", ".cpp"), *named("runtime/cpu/", ".cpp"), *core]
            # A compiler that rejects the precompiled header finds the plain one next.
            flags = [*flags, f"-iquote{folder}", "-include", "kernels.h"]
            for source in sources:
                inputs = f"src/{source} | {header}.gch"
                yield from _edge("cxx", f"{folder}/{source}.o", inputs, flags, source)
            name = self.package.kernels_name(capability)
            objects = " ".join(f"{folder}/{source}.o" for source in sources)
            yield from _edge("link", name, objects, [soname, *libraries], name)

        objects = " ".join(f"glue/{source}.o" for source in [*glue, *foreign])
        first, name = self.capabilities[0], self.package.glue_name
        flags = [needed := self.package.kernels_name(first), *libraries]
        if any(source.startswith("handwritten/cuda/") for source in foreign):
            flags += toolchain.torch_cuda_libraries()
        yield from _edge("link_glue", name, f"{objects} || {needed}", flags, name)

    def _handwritten(self) -> Iterator[tuple[str, list[str]]]:
        """Each source, with the flags that torch's own extensions can count on."""
        for device in ["cpu", "cuda"] if self.cuda else ["cpu"]:
            for suffix in (".cpp", ".cu"):
                for source in self.package.named(f"handwritten/{device}/", suffix):
                    yield source, toolchain.extension_flags(device, suffix)


def _quoted(words: Sequence[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def _rule(name: str, command: Sequence[str], tail: str, identity: str) -> Iterator[str]:
    """ninja reruns a command that has changed, so a comment names its compiler."""
    yield f"rule {name}"
    yield f"  command = {_quoted(command)} {tail} # {identity}"
    if tail == _COMPILE:
        yield from ("  depfile = $out.d", "  deps = gcc")


def _edge(
    rule: str, output: str, inputs: str, flags: Sequence[str], shown: str
) -> Iterator[str]:
    yield f"build {output}: {rule} {inputs}"
    yield f"  flags = {_quoted(flags)}"
    yield f"  description = {shown}"
