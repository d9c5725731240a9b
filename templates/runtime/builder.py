"""Compiles the package with ninja. `opforge build`, setup.py and import all come here.

The result is a glue library, and one library of CPU kernels for each instruction set.
The latter share a soname, so the glue binds to whichever has been loaded before it.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from . import toolchain
from .toolchain import BuildError

_STAMP = "stamp.json"
_SOURCE_SUFFIXES = (".h", ".hpp", ".cuh", ".cpp", ".cu")


@dataclass(frozen=True)
class Package:
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @cached_property
    def sources(self) -> dict[str, bytes]:
        """By the paths that they include each other with."""
        return {
            f"{prefix}{path.relative_to(root)}": path.read_bytes()
            for prefix, root in (
                ("", self.folder / "csrc"),
                ("runtime/", self.folder / "_runtime"),
            )
            for path in sorted(root.rglob("*"))
            if path.suffix in _SOURCE_SUFFIXES
        }

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(Path(toolchain.__file__).read_bytes())
        for name, content in self.sources.items():
            digest.update(b"%s\0%s\0" % (name.encode(), content))
        return digest.hexdigest()

    def named(self, prefix: str, suffix: str) -> list[str]:
        return [s for s in self.sources if s.startswith(prefix) and s.endswith(suffix)]


@dataclass(frozen=True)
class Binaries:
    """A folder of a package's binaries, which may be stale or not there at all."""

    package: Package
    folder: Path

    @property
    def glue(self) -> Path:
        return self.folder / f"lib{self.package.name}.so"

    def kernels(self, capability: str) -> Path:
        return self.folder / f"lib{self.package.name}_{capability.lower()}.so"

    def serve(self, capability: str) -> bool:
        """Whether they are the sources' own, and have all that a build here would."""
        try:
            stamp = json.loads((self.folder / _STAMP).read_bytes())
        except (OSError, ValueError):
            return False
        listed = os.environ.get("TORCH_CUDA_ARCH_LIST")
        has_cuda = stamp["cuda"] and listed in (None, stamp["architectures"])
        return (
            stamp["sources"] == self.package.fingerprint
            and capability in stamp["capabilities"]
            and self.glue.exists()
            and self.kernels(capability).exists()
            and (has_cuda or not toolchain.can_build_cuda())
        )

    @contextmanager
    def locked(self) -> Iterator[int]:
        """The system releases the lock if its holder is killed."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock.fileno()

    def build(self, capabilities: Iterable[str], lock: int) -> None:
        """Brings them up to date. The stamp goes last, so that it never lies."""
        capabilities, cuda = list(capabilities), toolchain.can_build_cuda()
        work = self.folder / "work"
        manifest = _Manifest(self, capabilities, cuda).text()
        (self.folder / _STAMP).unlink(missing_ok=True)
        # ninja goes by times, and a checkout or a copy can set those to anything. A copy
        # that is rewritten only when its content changes has times that mean what it needs.
        glue = "".join(
            f'#include "{s}"\n' for s in self.package.named("runtime/torch/", ".cpp")
        )
        files = {**self.package.sources, "runtime.cpp": glue.encode()}
        for name, content in files.items():
            _write_if_changed(work / "src" / name, content)
        _write_if_changed(work / "build.ninja", manifest.encode())
        _run_ninja(self.package.name, work, lock)

        for binary in (self.glue, *map(self.kernels, capabilities)):
            # A new file, since other processes may have the old one mapped.
            shutil.copy2(work / binary.name, work / "publishing")
            os.replace(work / "publishing", binary)
        stamp = {
            "sources": self.package.fingerprint,
            "capabilities": capabilities,
            "cuda": cuda,
            "architectures": os.environ.get("TORCH_CUDA_ARCH_LIST"),
        }
        (self.folder / _STAMP).write_text(json.dumps(stamp))


@dataclass(frozen=True)
class _Manifest:
    binaries: Binaries
    capabilities: list[str]
    cuda: bool

    def text(self) -> str:
        package, compiler = self.binaries.package, toolchain.compiler()
        compile_cxx = [*toolchain.launcher(), *compiler, *toolchain.host_flags()]
        lines = [
            *_rule("cxx", compile_cxx, "$flags -MD -MF $out.d -c $in -o $out"),
            *_rule(
                "link",
                [*compiler, "-shared", "-Wl,--no-undefined"],
                "$in $flags -o $out",
            ),
        ]

        def objects(
            rule: str, folder: str, sources: list[str], flags: list[str]
        ) -> list[str]:
            outputs = [f"{folder}/{source}.o" for source in sources]
            for source, output in zip(sources, outputs, strict=True):
                lines.extend(_edge(rule, output, [f"src/{source}"], flags, source))
            return outputs

        # The slowest files come first, so that no core waits for them at the end.
        core = package.named("runtime/core/", ".cpp")
        glue = objects(
            "cxx", "glue", ["runtime.cpp", *package.named("torch/", ".cpp"), *core], []
        )
        libraries = toolchain.torch_libraries()
        soname = f"-Wl,-soname,lib{package.name}_kernels.so"
        for capability in self.capabilities:
            sources = [
                *package.named("cpu/", ".cpp"),
                *package.named("runtime/cpu/", ".cpp"),
                *core,
            ]
            kernels = objects(
                "cxx",
                capability.lower(),
                sources,
                toolchain.capability_flags(capability),
            )
            name = self.binaries.kernels(capability).name
            lines += _edge("link", name, kernels, [soname, *libraries], name)
        if self.cuda:
            nvcc = [*toolchain.launcher(), toolchain.find_nvcc() or "nvcc", "-Isrc"]
            nvcc += toolchain.device_flags() + toolchain.architecture_flags()
            lines += _rule("nvcc", nvcc, "-MD -MF $out.d -c $in -o $out")
            glue += objects("nvcc", "cuda", package.named("", ".cu"), [])
            glue += objects("cxx", "cuda", package.named("runtime/cuda/", ".cpp"), [])
            libraries += toolchain.cuda_libraries()
        glue.append(self.binaries.kernels(self.capabilities[0]).name)
        name = self.binaries.glue.name
        lines += _edge("link", name, glue, libraries, name)
        return "\n".join(lines) + "\n"


def _quoted(words: list[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def _rule(name: str, command: list[str], tail: str) -> list[str]:
    lines = [f"rule {name}", f"  command = {_quoted(command)} {tail}"]
    return lines + (["  depfile = $out.d", "  deps = gcc"] if "-MD" in tail else [])


def _edge(
    rule: str, output: str, inputs: list[str], flags: list[str], shown: str
) -> list[str]:
    return [
        f"build {output}: {rule} {' '.join(inputs)}",
        f"  flags = {_quoted(flags)}",
        f"  description = {shown}",
    ]


def _write_if_changed(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _run_ninja(name: str, work: Path, lock: int) -> None:
    """Shows progress on stderr. ninja inherits the lock, in case it outlives us."""
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    status = f"{name}: compiled "
    output = []
    with subprocess.Popen(
        [toolchain.ninja(), "-j", jobs],
        cwd=work,
        env={**os.environ, "NINJA_STATUS": f"{status}[%f/%t] "},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[lock],
        text=True,
        errors="replace",
    ) as process:
        print(f"{name}: compiling in {work.parent}", file=sys.stderr, flush=True)
        for line in process.stdout or ():
            if line.startswith(status):
                print(line, end="", file=sys.stderr, flush=True)
            else:
                output.append(line)
    if process.returncode:
        raise BuildError(f"compiling {name} failed:\n{''.join(output)}")
