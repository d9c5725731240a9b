"""What a package's binaries are made of, and the rules that ninja builds them by.

A whole build is a glue library, and one library of CPU kernels for each instruction
set, of which the glue loads one. Being apart, they cannot lend each other an inline
function with wider instructions. In a build on demand, each variant of a kernel, each
composite body and each formula is a library of its own.

Each links its own copy of the runtime, so libraries from any versions of opforge can
share a process. Only the objects are shared, through the cache.
"""

from __future__ import annotations

import hashlib
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from . import toolchain
from .package import Package

_COMPILE = "$flags -MD -MF $out.d -c $in -o $out"
_LINK = "$in $flags -o $out"
_INCLUDE = re.compile(rb'#\s*include\s*"([^"]+)"')

# The generated files that need torch's tensor headers.
_TENSOR_SOURCES = ("torch/formulas.cpp", "torch/tensor_code.cpp")
# Those headers take a second even precompiled, so small files are compiled as one.
_JOINED, _JOINED_BYTES = "torch/joined.cpp", 1 << 15

# What the glue exports is left to the linker, so one object serves both kinds of build.
_GLUE_FLAGS = (
    *("-fvisibility=default", "-fvisibility-inlines-hidden"),
    "-fno-semantic-interposition",
)
_EXPORTS = {
    "glue.map": "opforge_*;",
    # What is compiled on demand calls the runtime, the namespace `of`, in the glue.
    "open-glue.map": "opforge_*; _ZN2of*; _ZNK2of*;",
    "function.map": 'extern "C++" { *_cuda::*; *_formulas::*; };',
}


@dataclass(frozen=True)
class Unit:
    """One run of a compiler."""

    rule: str
    source: str
    flags: tuple[str, ...]
    output: str
    key: str
    """A digest of all that it is compiled from, if it is shared through the cache."""
    header: Unit | None
    """The precompiled header that it starts with."""


@dataclass(frozen=True)
class Binary:
    name: str
    rule: str
    units: Sequence[Unit]
    flags: Sequence[str]


@dataclass(frozen=True)
class Manifest:
    package: Package
    is_on_demand: bool

    @cached_property
    def sources(self) -> dict[str, bytes]:
        """The package's, and the build's own.

        Those save parsing torch's headers again: two join other files, and two are
        precompiled.
        """
        includes = {
            "runtime.cpp": self.package.named("runtime/torch/", ".cpp"),
            _JOINED: self._host_code,
            "kernels.h": ["runtime/cpu/pointwise.h", "runtime/cpu/stage.h"],
            "tensors.h": ["runtime/torch/tensors/python.h"],
        }
        own = {
            name: "".join(f'#include "{file}"\n' for file in files)
            for name, files in includes.items()
        }
        for name, symbols in _EXPORTS.items():
            own[name] = f"{{ global: {symbols} local: *; }};\n"
        return self.package.sources | {name: own[name].encode() for name in own}

    @property
    def _host_code(self) -> list[str]:
        wanted = ("torch/shapes.cpp", *_TENSOR_SOURCES)
        return [source for source in wanted if source in self.package.sources]

    def glue(self, cuda: bool) -> Binary:
        named, name = self.package.named, self.package.glue_name
        # The slowest file comes first, so that no core waits for it at the end.
        sources = ["runtime.cpp", *named("runtime/core/", ".cpp")]
        own = self._host_code
        if self.is_on_demand:
            own = named("torch/shapes", ".cpp")
        elif own[1:] and sum(len(self.sources[each]) for each in own) < _JOINED_BYTES:
            own = [_JOINED]
        sources += own
        if cuda:
            sources += [*named("runtime/", ".cu"), *named("runtime/cuda/", ".cpp")]
        if cuda and not self.is_on_demand:
            sources += self._largest_first(named("cuda/", ".cu"))
        units = [*map(self._glue_unit, sources)]
        libraries = toolchain.torch_libraries()
        for device in ["cpu", "cuda"] if cuda else ["cpu"]:
            for suffix in (".cpp", ".cu"):
                for source in named(f"handwritten/{device}/", suffix):
                    flags = toolchain.extension_flags(device, suffix)
                    units.append(self._unit("glue", source, flags))
        if any(unit.source.startswith("handwritten/cuda/") for unit in units):
            libraries += toolchain.torch_cuda_libraries()
        # It only fills tables. Being last, it registers the ops once all else has been
        # initialised, and the linker takes no inline function from it that others have.
        units.append(self._glue_unit("torch/library.cpp", "-O0"))
        script = "open-glue.map" if self.is_on_demand else "glue.map"
        linking = _for_linker(f"-soname={name}", "-Bsymbolic", _exports(script))
        rule = "link_cuda" if cuda else "link"
        return Binary(name, rule, units, [*linking, *libraries, "-ldl"])

    def cpu_kernels(
        self, capability: str, name: str, sources: list[str], *only: str
    ) -> Binary:
        folder, flags = capability.lower(), toolchain.capability_flags(capability)
        header, named = self._unit(folder, "kernels.h", flags), self.package.named
        runtime = [*named("runtime/cpu/", ".cpp"), *named("runtime/core/", ".cpp")]
        kernels = self._largest_first(sources)
        units = [self._unit(folder, each, [*flags, *only], header) for each in kernels]
        units += [self._unit(folder, each, flags, header) for each in runtime]
        return Binary(name, "link", units, toolchain.torch_libraries())

    def function(
        self, name: str, folder: str, function: str, variant: int, capability: str
    ) -> Binary:
        """One generated function from a folder of csrc/, for a build on demand."""
        # A kernel with many variants goes on in other files, as `<function>_part2`.
        head = re.compile(rb"(?:void|Results)\s+%s(?:_part\d+)?\(" % function.encode())
        among = (
            _TENSOR_SOURCES
            if folder == "torch"
            else self.package.named(f"{folder}/", "")
        )
        sources = [each for each in among if head.search(self.sources.get(each, b""))]
        only_variant = f"-DOF_ONLY_VARIANT={variant}"
        if folder == "cpu":
            return self.cpu_kernels(capability, name, sources, only_variant)
        flags = [f"../{self.package.glue_name}", *_for_linker(_exports("function.map"))]
        if folder == "cuda":
            units = [self._glue_unit(source, only_variant) for source in sources]
            # It has its own copy of CUDA's runtime, which must be unloaded as late.
            units.append(self._glue_unit("runtime/cuda/teardown.cpp"))
            return Binary(name, "link_cuda", units, flags)
        only = "-DOF_ONLY", f"-DOF_ONLY_{function}"
        units = [self._glue_unit(source, *only) for source in sources]
        return Binary(name, "link", units, [*flags, *toolchain.torch_libraries()])

    def prerequisites(self, capability: str) -> list[Unit]:
        """What many functions need, and an idle core can compile beside the glue."""
        units = [*self.cpu_kernels(capability, "", []).units]
        if any(source in self.sources for source in _TENSOR_SOURCES):
            units.append(self._tensor_header())
        return units

    def _largest_first(self, sources: list[str]) -> list[str]:
        return sorted(sources, key=lambda source: -len(self.sources[source]))

    def _tensor_header(self) -> Unit:
        return self._unit("glue", "tensors.h", _GLUE_FLAGS)

    def _glue_unit(self, source: str, *flags: str) -> Unit:
        if source.endswith(".cu"):
            return self._unit("glue", source, flags)
        needs_tensors = source in (*_TENSOR_SOURCES, _JOINED)
        header = self._tensor_header() if needs_tensors else None
        return self._unit("glue", source, [*_GLUE_FLAGS, *flags], header)

    def _unit(
        self, folder: str, source: str, flags: Sequence[str], header: Unit | None = None
    ) -> Unit:
        rule = "nvcc" if source.endswith(".cu") else "cxx"
        if header:
            # A compiler that rejects the precompiled header finds the plain one next.
            flags = [*flags, f"-iquoteshared/{header.key}", "-include", header.source]
        # An edit gives a build on demand a new folder, where its old objects help too.
        is_generated = source.startswith(("cpu/", "cuda/", "torch/"))
        is_shared = self.is_on_demand if is_generated else "handwritten/" not in source
        key = self._key(rule, source, flags) if is_shared else ""
        file = f"{source}.gch" if source.endswith(".h") else f"{source}.o"
        output = (
            f"shared/{key}/{PurePosixPath(file).name}" if key else f"{folder}/{file}"
        )
        return Unit(rule, source, tuple(flags), output, key, header)

    def _key(self, rule: str, source: str, flags: Sequence[str]) -> str:
        command, identity = _compiler(rule)
        recipe = [toolchain.torch_identity(), identity, *toolchain.portable(command)]
        digest = hashlib.sha256(ascii([*recipe, *flags]).encode())
        # torch's own headers include the .hpp.
        reached = [source, *self.package.named("runtime/", ".hpp")]
        for name in reached:
            digest.update(b"%s\0%s\0" % (name.encode(), self.sources[name]))
            for included in map(bytes.decode, _INCLUDE.findall(self.sources[name])):
                for path in (included, str(PurePosixPath(name).parent / included)):
                    if path in self.sources and path not in reached:
                        reached.append(path)
        return digest.hexdigest()[:32]


def ninja_file(
    binaries: Sequence[Binary], to_compile: Collection[Unit]
) -> Iterator[str]:
    """Its lines. The outputs of any other units must be there already."""
    for rule in sorted({unit.rule for unit in to_compile}):
        yield from _rule(rule, *_compiler(rule), _COMPILE)
    for rule in sorted({binary.rule for binary in binaries}):
        linker = toolchain.linker(cuda=rule == "link_cuda")
        yield from _rule(rule, linker, toolchain.host_identity(), _LINK)
    for unit in to_compile:
        # The flags change with the header, so its time does not matter.
        header = unit.header
        after = f" || {header.output}" if header and header in to_compile else ""
        inputs = f"src/{unit.source}{after}"
        yield from _edge(unit.rule, unit.output, inputs, unit.flags, unit.source)
    for binary in binaries:
        inputs = " ".join(unit.output for unit in binary.units)
        # ninja starts on the longest chain, and the first binary has the slowest units.
        inputs += f" || {binaries[0].name}" if binary is not binaries[0] else ""
        yield from _edge(binary.rule, binary.name, inputs, binary.flags, binary.name)


def _compiler(rule: str) -> tuple[list[str], str]:
    """The command, and its identity."""
    if rule == "nvcc":
        return [*toolchain.device_compiler(), "-Isrc"], toolchain.device_identity()
    return toolchain.host_compiler(), toolchain.host_identity()


def _exports(script: str) -> str:
    return f"--version-script=src/{script}"


def _for_linker(*flags: str) -> list[str]:
    """In the spelling that nvcc and g++ share."""
    return [word for flag in flags for word in ("-Xlinker", flag)]


def _quoted(words: Sequence[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def _rule(name: str, command: Sequence[str], identity: str, tail: str) -> Iterator[str]:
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
