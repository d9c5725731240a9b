"""How CUDA faults are collected, and what they do at exit, on a mock of the runtime."""

import subprocess
import textwrap
from pathlib import Path

import pytest
from opforge.templates.runtime import toolchain

from support.projects import ROOT, run_python

UNCOLLECTED = "opforge: a CUDA error was never collected: take: bad index\n"
UNCHECKED = "opforge: cuda:0 is still busy at exit, so its last calls are unchecked\n"
STREAMS = pytest.mark.parametrize("stream", [0, 1], ids=["default", "side"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    mock = Path(__file__).with_name("mock_cuda")
    built = tmp_path_factory.mktemp("mock_cuda") / "harness.so"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{mock}", f"-I{ROOT / 'templates'}"]
    command = [*toolchain.compiler(), *flags, mock / "harness.cpp", "-o", built]
    subprocess.run(command, check=True)
    start = f"""
        import ctypes, os, sys, threading
        gpu = ctypes.CDLL({str(built)!r})
        gpu.collect.restype = ctypes.c_char_p
    """

    def run(code):
        whole = textwrap.dedent(start) + textwrap.dedent(code)
        done = run_python(whole, check=False, timeout=60, env={"PYTHONUNBUFFERED": ""})
        return done.returncode, done.stdout, done.stderr

    return run


@STREAMS
def test_an_unfinished_faulty_call_fails_the_process(run, tmp_path, stream):
    code = f"""
        log = open({str(tmp_path / "log")!r}, "w")
        log.write("kept")
        print("buffered")
        gpu.use(0, {stream})
        gpu.call(3, 2, True)
    """
    assert run(code) == (1, "buffered\n", UNCOLLECTED)
    assert (tmp_path / "log").read_text() == "kept"


def test_a_collected_fault_does_not_fail_the_process(run):
    code = "gpu.call(1, 5, True); print(gpu.collect(True), gpu.collect(True))"
    assert run(code) == (0, "b'take: bad index' b''\n", "")


def test_a_fault_does_not_hide_another_status(run):
    code = "gpu.call(1, 1, True); gpu.finish_stream(); sys.exit(7)"
    assert run(code) == (7, "", UNCOLLECTED)


@STREAMS
def test_nothing_waits_for_later_work(run, stream):
    code = f"""
        gpu.use(0, {stream})
        gpu.call(3, 5, False)
        gpu.start_endless_work()
        print(gpu.collect(True))
    """
    assert run(code) == (0, "b''\n", "")


def test_an_exit_gives_up_on_a_call_that_is_stuck(run):
    assert run("gpu.start_endless_work(); gpu.call(1, 1, True)") == (0, "", UNCHECKED)


def test_a_crash_does_not_wait_at_all(run):
    code = "gpu.start_endless_work(); gpu.call(1, 1, True); sys.exit('crash')"
    assert run(code) == (1, "", "crash\n")


def test_a_forked_child_exits_without_its_parents_fault(run):
    code = """
        gpu.call(1, 1, True)
        gpu.finish_stream()
        if os.fork() == 0:
            sys.exit()
        print(os.wait()[1])
    """
    assert run(code) == (1, "0\n", UNCOLLECTED)


def test_collecting_makes_no_call_to_cuda_if_nothing_could_fail(run):
    assert run("print(gpu.collect(True), gpu.cuda_calls())") == (0, "b'' 0\n", "")


@pytest.mark.parametrize("wait", [False, True])
def test_a_thread_that_collects_touches_only_the_faulty_device(run, wait):
    code = f"""
        def work():
            gpu.use(3, 1)
            gpu.call(1, 1, True)
            gpu.finish_stream()

        (worker := threading.Thread(target=work)).start()
        worker.join()
        print(gpu.collect({wait}), bin(gpu.contexts()), gpu.current_device())
    """
    assert run(code) == (0, "b'take: bad index' 0b1000 0\n", "")


def test_a_capture_is_left_alone_and_its_replays_are_checked(run):
    code = """
        gpu.use(0, 1)
        gpu.set_capturing(True)
        gpu.call(1, 1, True)
        print(gpu.collect(True), gpu.events_recorded())
        gpu.set_capturing(False)
        gpu.replay_faulty_graph(5)
        print(gpu.collect(True))
        gpu.use(0, 0)
        gpu.replay_faulty_graph(5)
    """
    assert run(code) == (1, "b'' 0\nb'take: bad index'\n", UNCOLLECTED)
