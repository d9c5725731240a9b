"""The `opforge` command.

The stages take half a second to import, so each command imports its own when it runs.
"""

from __future__ import annotations

import argparse
import atexit
import gc
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from opforge import compiling
from opforge.spec.diagnostics import UserError, count
from opforge.testing import command as testing


def main(arguments: Sequence[str] | None = None) -> int:
    # The IR is many small objects with few cycles, not worth the collector's time.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    options = _parse(arguments)
    if arguments is None:  # The process is ours alone.
        _exit_on_signals()
    try:
        return _run(options)
    except BrokenPipeError:
        # The reader has seen enough, as in `opforge explain | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UserError, OSError) as error:
        _report(error)
        return 1
    except KeyboardInterrupt:
        return 130


def _exit_on_signals() -> None:
    """As an exception, so that drafts are removed and other processes stopped."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        # Under nohup, SIGHUP stays ignored.
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def _report(error: UserError | OSError) -> None:
    text = error if isinstance(error, UserError) else f"opforge: error: {error}"
    print(text, file=sys.stderr)


def _run(options: argparse.Namespace) -> int:
    folder = options.folder
    if options.command == "init":
        _init(folder)
    elif not (folder / "ops.yaml").is_file():
        raise UserError(f"opforge: error: there is no ops.yaml in {folder.absolute()}")
    elif options.command == "generate":
        _generate(folder, options.check)
    elif options.command == "explain":
        _explain(folder, options.op, options.dump_ir)
    elif options.command == "bench":
        return _bench(folder, options)
    elif options.command == "build" and options.watch:
        _watch(folder)
    else:
        with compiling.compiler() as compile_package:
            _build(folder, compile_package)
    return testing.run(folder, options.k) if options.command == "test" else 0


def _init(folder: Path) -> None:
    from opforge import scaffold

    library = scaffold.write(folder)
    _generate(folder)
    print(f"{folder}: a new project, {library}; its README.md says what to run next")


def _build(folder: Path, compile_package: Callable[[Path], None]) -> None:
    compile_package(package := _generate(folder))
    print(f"{package}: built; import it with {package.parent} on the path")


def _watch(folder: Path) -> None:
    from opforge import watching

    saves = watching.saves(folder)
    while True:
        with compiling.compiler() as compile_package:
            next(saves)  # Meanwhile the compiler imports torch.
            try:
                _build(folder, compile_package)
            except (UserError, OSError) as error:
                _report(error)
        print("waiting for a save; Ctrl-C stops", flush=True)


def _explain(folder: Path, op: str, dumps_ir: bool) -> None:
    from opforge import project
    from opforge.explain.dump import dump_ir
    from opforge.explain.report import explain

    text = dump_ir(folder, op) if dumps_ir else explain(*project.check(folder, op), op)
    print(text, flush=True)


def _bench(folder: Path, options: argparse.Namespace) -> int:
    # The profiler, which gauges CPU memory, would log each start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    _generate(folder)
    from opforge.bench.command import Request, run

    asked = options.op, options.sizes, options.device, not options.no_compile
    return run(folder, Request(*asked, options.at_least))


def _generate(folder: Path, check: bool = False) -> Path:
    from opforge import project
    from opforge.cache import Cache
    from opforge.emit import output

    package, changes = project.generate(folder, None if check else Cache())
    stale = [f"{path}: {state}" for path, state in changes.describe()]
    if check and stale:
        raise UserError("\n".join([*stale, "run 'opforge generate' to update these"]))
    is_new = not package.exists()
    changes.apply()
    for path in changes.removals:
        print(f"{path}: removed, as it is no longer generated")
    for other in output.other_packages(package) if is_new else ():
        print(
            f"{other}: left alone. If {package.name} is its new name, "
            "delete it, and change the name in setup.py"
        )
    state = f"{count(len(stale), 'file')} updated" if stale else "up to date"
    print(f"{package}: {state}", flush=True)
    return package


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if options.command != "bench" or any(word.startswith("-") for word in rest):
        return parser.parse_args(arguments)
    words = [*options.words, *rest]
    options.sizes = [word for word in words if re.match(r"\w+ *[=:]", word)]
    names = [word for word in words if word not in options.sizes]
    # A lone word is the folder, unless it may be an op of the project that is here.
    is_here = Path("ops.yaml").is_file() and all(
        n[:1] != "." and "/" not in n for n in names
    )
    if len(names) == 1 and not is_here and Path(names[0]).is_dir():
        names.insert(0, "")
    if len(names) > 2 or (options.sizes and not any(names[:1])):
        parser.error("bench takes an op, a folder, and that op's sizes, such as N=4096")
    options.op, options.folder = [*names, ""][0], Path(*names[1:])
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="opforge",
        description="Turns ops.yaml and derivatives.yaml into PyTorch ops.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    init = commands.add_parser("init", help="write a new project into DIR")
    init.add_argument("folder", type=Path, metavar="DIR", help="names the library")
    generate = commands.add_parser("generate", help="write DIR/generated/<library>/")
    generate.add_argument(
        "--check", action="store_true", help="write nothing; exit 1 if it is stale"
    )
    build = commands.add_parser("build", help="generate, then compile")
    build.add_argument("--watch", action="store_true", help="again on each save")
    test = commands.add_parser("test", help="build, then check every op")
    test.add_argument(
        "-k", default="", metavar="WORDS", help="choose cases by name, as in pytest"
    )
    explains = commands.add_parser("explain", help="say how an op runs")
    explains.add_argument("op", metavar="OP", help="an op's name, or an overload's")
    explains.add_argument(
        "--dump-ir", action="store_true", help="print the IR after each pass instead"
    )
    usage = "%(prog)s [options] [OP] [DIR] [NAME=VALUE ...]"
    bench = commands.add_parser("bench", help="time ops beside torch", usage=usage)
    bench.add_argument(
        "words",
        nargs="*",
        metavar="OP, DIR, NAME=VALUE",
        help="an op (default: each with a key 'bench'), the folder with ops.yaml, "
        "and sizes, arguments or dtypes, such as N=4096 T=bf16",
    )
    bench.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: cuda, if there is a GPU"
    )
    bench.add_argument("--no-compile", action="store_true", help="skip torch.compile")
    bench.add_argument(
        "--at-least",
        type=float,
        metavar="RATIO",
        help="exit 1 if an op's speed is under this multiple of its reference's best",
    )
    where = "the folder with ops.yaml (default: the current one)"
    for command in (generate, build, test, explains):
        command.add_argument(
            "folder", nargs="?", type=Path, default=Path(), metavar="DIR", help=where
        )
    return parser
