"""Runs a build's programs, so that none outlives the process that wants the build."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

# It waits for its stdin to close, as that does even when we get SIGKILL. Then it stops
# its process group, and reads what the group still prints until all of it has exited.
_WATCHDOG = "trap '' TERM; read _; kill 0; exec cat <&1 >/dev/null"


def run(
    command: Sequence[str],
    folder: Path,
    env: Mapping[str, str] | None = None,
    is_progress: Callable[[str], bool] = lambda line: False,
    lock: int | None = None,
) -> tuple[int, str]:
    """The exit status, and the lines of output that `is_progress` has not taken.

    `lock` stays held until the program has stopped. The program does not inherit it,
    since a launcher such as sccache would hand it on to a daemon.
    """
    reading, writing = os.pipe()
    with (
        open(reading, errors="replace") as lines,
        open(writing, "wb") as sink,
        subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG],
            stdin=subprocess.PIPE,
            stdout=lines,
            stderr=subprocess.DEVNULL,
            pass_fds=[] if lock is None else [lock],
            process_group=0,
        ) as watchdog,
    ):
        with sink:
            program = subprocess.Popen(
                command,
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                process_group=watchdog.pid,
            )
        try:
            output = "".join(line for line in lines if not is_progress(line))
            program.wait()
            watchdog.kill()
        finally:
            watchdog.communicate()
            program.wait()
    return program.returncode, output
