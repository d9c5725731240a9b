"""Generated ops work under DDP and on DTensors, with two ranks on loopback."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import opforge_ops  # noqa: F401  (built once, ahead of the ranks)


def test_two_ranks_agree_with_one_process(tmp_path):
    def run(rank):
        program = Path(__file__).with_name("ranks.py")
        return subprocess.run(
            [sys.executable, program, str(rank), tmp_path / "store"],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
            timeout=600,
        )

    with ThreadPoolExecutor() as pool:
        ranks = list(pool.map(run, range(2)))
    passed = [len(done.stdout.split()) for done in ranks]
    assert passed == [4, 4], "\n".join(done.stderr for done in ranks)
