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
from opforge.testing.checks.registry import Case
from opforge.testing.op_under_test import (
    Failure,
    Gap,
    Inapplicable,
    Untested,
    ops_under_test,
)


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
    def __init__(self, *, case: Case, **options: Any) -> None:
        super().__init__(**options)
        self.case = case

    def runtest(self) -> None:
        try:
            self.case.run()
        except Inapplicable as reason:
            pytest.skip(str(reason))

    def repr_failure(self, excinfo: Any, style: Any = None) -> Any:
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
        self._failed: dict[str, dict[str, None]] = defaultdict(dict)
        self._untested: dict[str, dict[str, None]] = defaultdict(dict)
        self._gaps: dict[str, dict[str, None]] = defaultdict(dict)
        self._texts: dict[str, tuple[str, list[str]]] = {}

    @property
    def passed(self) -> set[str]:
        return self._passed - {*self._failed, *self._untested}

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> Any:
        return Project.from_parent(parent, path=file_path)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: Item, call: pytest.CallInfo[None]) -> Any:
        report = yield
        name = item.case.subject.op.name
        if report.passed and call.when == "call":
            self._passed.add(name)
        elif report.failed:
            is_untested = call.excinfo and isinstance(call.excinfo.value, Untested)
            (self._untested if is_untested else self._failed)[name][
                item.case.check
            ] = None
            text = report.longreprtext
            headlines = [line for line in text.splitlines() if ": error: " in line]
            self._texts.setdefault("\n".join(headlines) or text, (text, []))[1].append(
                item.name
            )
        return report

    def pytest_runtest_logstart(self, location: tuple[str, int, str]) -> None:
        self._progress.write_text(location[2])

    def pytest_warning_recorded(self, warning_message: WarningMessage) -> None:
        if isinstance(warning_message.message, Gap):
            text, *typings = warning_message.message.args
            self._gaps[text].update(dict.fromkeys(typings))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        write = terminalreporter.write_line
        for text, (first, *others) in self._texts.values():
            more = f", and {count(len(others), 'more case')}" if others else ""
            terminalreporter.section(first + more, sep="_", red=True)
            write(text)
        terminalreporter.section("ops")
        for gap, typings in self._gaps.items():
            where = f" (at {', '.join(typings)})" if typings else ""
            write(f"note: {gap}{where}", yellow=True)
        if self._failed:
            write("If an op is not meant for the input shown, give it a key 'inputs'.")
        for label, ops in (("FAILED", self._failed), ("NOT TESTED", self._untested)):
            for name, which in ops.items():
                write(f"{label} {name}: {', '.join(which)}", red=True)
        write(f"{count(len(self.passed), 'op')} passed")
