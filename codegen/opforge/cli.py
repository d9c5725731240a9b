"""The `opforge` command."""

from __future__ import annotations

import argparse
import gc
import sys
from collections.abc import Sequence
from pathlib import Path

from opforge import compiling, project, scaffold
from opforge.spec.diagnostics import UserError, count


def main(arguments: Sequence[str] | None = None) -> int:
    # The IR is many small objects with no cycles, not worth the collector's time.
    gc.set_threshold(100_000)
    options = _parser().parse_args(arguments)
    try:
        if options.command == "build":
            _build(options.folder)
        elif options.command == "init":
            _init(options.folder)
        else:
            _generate(options.folder, options.check)
    except UserError as error:
        print(error, file=sys.stderr)
        return 1
    except OSError as error:
        print(f"opforge: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _init(folder: Path) -> None:
    library = scaffold.write(folder)
    _generate(folder, only_check=False)
    print(f"{folder}: a new project, {library}; its README.md says what to run next")


def _generate(folder: Path, only_check: bool) -> Path:
    if not (folder / "ops.yaml").is_file():
        raise UserError(f"opforge: error: there is no ops.yaml in {folder.absolute()}")
    package, changes = project.generate(folder)
    stale = [f"{path}: {state}" for path, state in changes.describe()]
    if only_check and stale:
        raise UserError("\n".join([*stale, "run 'opforge generate' to update these"]))
    changes.apply()
    state = f"{count(len(stale), 'file')} updated" if stale else "up to date"
    print(f"{package}: {state}", flush=True)
    return package


def _build(folder: Path) -> None:
    with compiling.compiler() as compile_package:
        package = _generate(folder, only_check=False)
        compile_package(package)
    print(f"{package}: built; import it with {package.parent} on the path")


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
    for command in (generate, build):
        command.add_argument(
            "folder",
            nargs="?",
            type=Path,
            default=Path(),
            metavar="DIR",
            help="the folder with ops.yaml (default: the current one)",
        )
    return parser
