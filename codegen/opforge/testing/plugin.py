"""The pytest plugin that turns a built project into test items, and sums them up."""

from __future__ import annotations

import importlib
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from warnings import WarningMessage

import pytest
import torch

from opforge import project
from opforge.spec.diagnostics import count
from opforge.testing.checks import registry
from opforge.testing.op_under_test import ops_under_test
from opforge.testing.outcomes import Failure, Gap, Inapplicable, Untested


class Project(pytest.File):
    """ops.yaml."""

    def collect(self) -> Iterator[pytest.Item]:
        library, ops = project.check(self.path.parent)
        sys.path.insert(0, str(self.path.parent / "generated"))
        importlib.import_module(library.name)
        devices = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
        for case in registry.cases(ops_under_test(library, ops), devices):
            yield Item.from_parent(self, name=str(case), case=case)


class Item(pytest.Item):
    def __init__(self, *, case: registry.Case, **options: Any) -> None:
        super().__init__(**options)
        self.case = case

    def runtest(self) -> None:
        try:
            self.case.run()
        except Inapplicable as reason:
            pytest.skip(str(reason))

    def repr_failure(self, excinfo: Any, style: Any = None) -> str:
        if isinstance(excinfo.value, Failure):
            return str(excinfo.value)
        return "".join(traceback.format_exception(excinfo.value, limit=-8))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class Summary:
    """Says each error once, however many dtypes and devices show it."""

    def __init__(self, progress: Path) -> None:
        self._progress = progress
        """Names the case that is running, in case that kills the process."""
        self._passed: set[str] = set()
        self._checks: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        """By verdict and op, those that did not pass."""
        self._errors: dict[str, list[tuple[str, str]]] = defaultdict(list)
        """By headline, each case that has the error, with its whole report."""
        self._gaps: dict[str, dict[str, None]] = defaultdict(dict)

    @property
    def passed(self) -> set[str]:
        return self._passed - {name for _, name in self._checks}

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> Any:
        return Project.from_parent(parent, path=file_path)

    def pytest_runtest_makereport(self, item: Item, call: pytest.CallInfo[Any]) -> None:
        name, raised = item.case.typing.subject.op.name, call.excinfo
        if raised and not raised.errisinstance(pytest.skip.Exception):
            verdict = "NOT TESTED" if raised.errisinstance(Untested) else "FAILED"
            self._checks[verdict, name][item.case.check] = None
            text = item.repr_failure(raised)
            headlines = [line for line in text.splitlines() if ": error: " in line]
            self._errors["\n".join(headlines) or text].append((item.name, text))
        elif call.when == "call" and not raised:
            self._passed.add(name)

    def pytest_runtest_logstart(self, location: tuple[str, int, str]) -> None:
        self._progress.write_text(location[2])

    def pytest_warning_recorded(self, warning_message: WarningMessage) -> None:
        if isinstance(warning_message.message, Gap):
            text, *typings = warning_message.message.args
            self._gaps[text].update(dict.fromkeys(typings))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        write = terminalreporter.write_line
        for (case, text), *others in self._errors.values():
            more = f", and {count(len(others), 'more case')}" if others else ""
            terminalreporter.section(case + more, sep="_", red=True)
            write(text)
        terminalreporter.section("ops")
        for gap, typings in self._gaps.items():
            where = f" (at {', '.join(typings)})" if typings else ""
            write(f"note: {gap}{where}", yellow=True)
        if any(verdict == "FAILED" for verdict, _ in self._checks):
            write("If an op is not meant for the input shown, give it a key 'inputs'.")
        for (verdict, name), checks in sorted(self._checks.items()):
            write(f"{verdict} {name}: {', '.join(checks)}", red=True)
        write(f"{count(len(self.passed), 'op')} passed")
