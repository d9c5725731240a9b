"""Which binaries an import gets, on a package of a few lines that compiles at once."""

import ctypes
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from opforge.templates.runtime import finder, probes, store, toolchain
from opforge.templates.runtime.package import Package
from opforge.templates.runtime.toolchain import BuildError

from support.projects import run_python, write_project

SOURCES = {
    "_runtime/cpu/pointwise.h": "#ifndef VALUE\n#define VALUE 1\n#endif",
    "_runtime/cpu/stage.h": "",
    "_runtime/torch/glue.cpp": '#include "runtime/torch/glue.h"',
    "_runtime/torch/glue.h": 'extern "C" int opforge_version() { return 1; }',
    "csrc/cpu/op.cpp": 'extern "C" [[gnu::visibility("default")]] int value() '
    "{ return VALUE; }",
    "csrc/cuda/op.cu": "__global__ void op() {}",
    "csrc/torch/library.cpp": "int glue() { return 0; }",
}
NVCC = toolchain.find_nvcc()
needs_nvcc = pytest.mark.skipif(not NVCC, reason="there is no nvcc")
needs_avx2 = pytest.mark.skipif("AVX2" not in toolchain.CAPABILITIES, reason="not x86")


class Machine:
    """A package, with a cache and stand-in programs of its own."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch, self.name = folder, monkeypatch, "toy"
        for name, text in SOURCES.items():
            self.write(name, text)
        self.set(
            OPFORGE_CACHE=folder / "cache",
            CUDA_HOME=folder / "none",
            **dict.fromkeys(["CXX", "CXXFLAGS", "OPFORGE_COMPILER_LAUNCHER"], ""),
            TORCH_CUDA_ARCH_LIST="8.0",
        )

    @property
    def package(self):
        return Package(self.folder / self.name)

    @property
    def objects(self):
        return sorted(self.folder.glob("cache/objects/*"))

    def turn_to(self, name):
        """Another library, with the same sources."""
        shutil.copytree(self.package.folder, self.folder / name)
        self.name = name

    def write(self, name, text):
        (self.package.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.package.folder / name).write_text(text + "\n")

    def set(self, **variables):
        for name, value in variables.items():
            self.monkeypatch.setenv(name, str(value))

    def program(self, name, script):
        path = self.folder / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    def with_nvcc(self, script=""):
        self.monkeypatch.setattr(torch.version, "cuda", "13.0")
        self.program("nvcc", f'{script}\nexec {NVCC} "$@"')
        self.set(CUDA_HOME=self.folder)

    def build(self, is_wheel=False, capability="DEFAULT"):
        built = finder.build(self.package, [capability], is_wheel)
        if is_wheel:
            shutil.rmtree(built.work)
        return built

    def find(self, capability="DEFAULT"):
        return finder.find(self.package, capability)

    def find_warm(self):
        with self.monkeypatch.context() as patch:
            patch.setattr(subprocess, "Popen", lambda *a, **k: pytest.fail(f"ran {a}"))
            return self.find()

    def load(self, binary):
        """A copy, since a process loads each path only once."""
        copy = self.folder / f"loaded{len(os.listdir(self.folder))}.so"
        return ctypes.CDLL(shutil.copy(binary, copy))

    def value(self):
        return self.load(self.find().kernels("DEFAULT")).value()

    def version(self):
        return self.load(self.find().glue).opforge_version()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def inodes(folder):
    return {
        p.name: (p.stat().st_ino, p.stat().st_mtime_ns) for p in folder.glob("*.so")
    }


@pytest.mark.parametrize("first", [Machine.find, Machine.build])
def test_flags_last_only_while_they_are_set(machine, first):
    machine.set(CXXFLAGS="-DVALUE=2")
    built = first(machine)
    assert machine.value() == 2
    machine.set(CXXFLAGS="")
    assert machine.value() == 1
    machine.set(CXXFLAGS="-DVALUE=2")
    assert machine.find_warm() == built


@pytest.mark.parametrize("step", [Machine.find, Machine.build])
def test_a_compiler_that_is_updated_in_place_compiles_again(machine, step):
    for value in (2, 30):
        machine.set(CXX=machine.program("c++", f'exec c++ -DVALUE={value} "$@"'))
        step(machine)
        assert machine.value() == value


def test_a_wheel_serves_whatever_the_compiler_and_flags(machine):
    wheel = machine.build(is_wheel=True)
    machine.set(CXX=machine.program("other", 'exec c++ "$@"'), CXXFLAGS="-ffast-math")
    assert machine.find_warm() == wheel


@pytest.mark.parametrize("first", [Machine.find, Machine.build])
def test_an_image_serves_with_no_compiler_or_an_unfit_one(machine, first):
    built = first(machine)
    machine.set(CXX="no-such-compiler")
    assert machine.find_warm() == built
    machine.set(CXX="false")
    assert machine.find() == built


@pytest.mark.parametrize(
    ("variable", "flags", "named"),
    [
        ("CXXFLAGS", "-g -ffast-math", "-ffast-math"),
        ("CXXFLAGS", "-Ofast", "-Ofast"),
        ("CXXFLAGS", "'-ffinite-math-only'", "-ffinite-math-only"),
        ("CXXFLAGS", "-ffp-contract=fast", "-ffp-contract=fast"),
        ("CXXFLAGS", "-fno-signed-zeros", "-fno-signed-zeros"),
        ("CXXFLAGS", "-fno-wrapv", "-fno-wrapv"),
        ("CXXFLAGS", "--optimize=fast", "-Ofast"),
        ("CXXFLAGS", "@{}/flags", "-freciprocal-math"),
        ("CXX", "c++ -funsafe-math-optimizations", "-funsafe-math-optimizations"),
        ("CXX", "{}/bin/fast c++", "-ffast-math"),
        ("OPFORGE_COMPILER_LAUNCHER", "{}/bin/fast", "-ffast-math"),
    ],
)
def test_flags_that_change_results_are_refused(machine, variable, flags, named):
    (machine.folder / "flags").write_text("-freciprocal-math")
    machine.program("fast", 'exec "$@" -ffast-math')
    machine.set(**{variable: flags.format(machine.folder)})
    with pytest.raises(BuildError, match=f"^{named} would change the ops' results"):
        machine.find()


def test_flags_that_only_look_like_those_are_taken(machine):
    machine.set(CXXFLAGS="-fno-fast-math -ffp-contract=off -I/opt/no-fast-math -O3")
    assert machine.value() == 1


def test_an_old_compiler_is_named(machine):
    machine.set(CXX=machine.program("old", 'exec c++ -U__GNUC__ -D__GNUC__=11 "$@"'))
    with pytest.raises(BuildError, match=r"old' is g\+\+ 11, which is too old"):
        machine.find()


def test_a_compiler_may_have_a_relative_path(machine, monkeypatch):
    monkeypatch.chdir(machine.program("mine", 'exec c++ -DVALUE=4 "$@"').parent)
    machine.set(CXX="./mine")
    assert machine.value() == 4


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def zeroed(path):
    before, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:64].ljust(len(content), b"\0"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("damage", [cut_short, zeroed])
@pytest.mark.parametrize("where", ["*.so", "**/*.so", "**/*.*"])
def test_damaged_files_are_made_again(machine, damage, where):
    built = machine.find()
    whole = built.glue.read_bytes()
    for path in filter(Path.is_file, built.folder.glob(where)):
        damage(path)
    assert machine.value() == 1 and built.glue.read_bytes() == whole


@pytest.mark.parametrize("damage", [cut_short, zeroed])
@pytest.mark.parametrize("has_cache", [True, False])
def test_a_damaged_object_is_not_trusted_after_an_edit(machine, damage, has_cache):
    if not has_cache:
        (machine.folder / "cache").touch()
    work = machine.build().work
    objects = [*work.rglob("*.o"), *work.rglob("*.gch"), *machine.objects]
    assert len(objects) == 4
    for path in objects:
        damage(path)
    machine.write("csrc/cpu/more.cpp", "int more() { return VALUE; }")
    machine.write("csrc/torch/library.cpp", "")
    assert machine.value() == machine.version() == 1


def compiled(capfd):
    return {line.split()[-1] for line in capfd.readouterr().err.splitlines()}


def test_a_further_library_compiles_only_its_own_files(machine, capfd):
    machine.find()
    assert {"runtime.cpp", "kernels.h"} < compiled(capfd)
    machine.turn_to("other")
    machine.set(OPFORGE_COMPILER_LAUNCHER=machine.program("launcher", 'exec "$@"'))
    machine.build()
    sources = {name for name in compiled(capfd) if name.endswith((".cpp", ".h"))}
    assert sources == {"cpu/op.cpp", "torch/library.cpp"}
    shutil.rmtree(machine.folder / "cache")
    assert machine.find_warm() and machine.value() == machine.version() == 1


def test_libraries_of_two_versions_each_get_their_own_runtime(machine):
    old = ctypes.CDLL(machine.find().glue, ctypes.RTLD_GLOBAL)
    machine.turn_to("newer")
    header = SOURCES["_runtime/torch/glue.h"].replace("1", "2")
    machine.write("_runtime/torch/glue.h", header)
    machine.write("_runtime/cpu/pointwise.h", "#define VALUE 3")
    assert (old.opforge_version(), machine.version(), machine.value()) == (1, 2, 3)


def test_another_torch_gets_its_own_runtime(machine, monkeypatch, capfd):
    machine.find()
    machine.turn_to("other")
    capfd.readouterr()
    monkeypatch.setattr(torch.version, "git_version", "another")
    machine.find()
    assert "runtime.cpp" in compiled(capfd)


def test_without_a_cache_a_build_keeps_the_runtime_itself(machine, capfd):
    (machine.folder / "cache").touch()
    machine.build()
    capfd.readouterr()
    machine.write("csrc/cpu/more.cpp", "int more() { return VALUE; }")
    assert machine.value() == 1
    assert not {"runtime.cpp", "kernels.h", "cpu/op.cpp"} & compiled(capfd)


def test_libraries_that_fill_the_cache_at_once_all_work(machine):
    packages = []
    for name in "abcd":
        machine.turn_to(name)
        packages.append(machine.package)
    with ThreadPoolExecutor() as pool:
        built = list(pool.map(lambda each: finder.find(each, "DEFAULT"), packages))
    assert [ctypes.CDLL(each.glue).opforge_version() for each in built] == [1] * 4
    machine.turn_to("later")
    assert machine.value() == machine.version() == 1


def test_a_full_cache_loses_what_is_ours_and_has_long_been_unused(machine, monkeypatch):
    machine.set(CXXFLAGS="-DVALUE=2")
    unused, stale = machine.find(), set(machine.objects)
    machine.set(CXXFLAGS="")
    machine.find()
    reused = set(machine.objects) - stale
    cache = machine.folder / "cache"
    strangers = [cache / "objects/notes-1", cache / "mine/torch-2"]
    for path in strangers:
        path.parent.mkdir(exist_ok=True)
        path.write_text("Not opforge's.")
    for path in [*cache.rglob("*")]:
        os.utime(path, (0, 0))
    store.trim()
    assert unused.glue.exists()
    for path in [*cache.rglob("*")]:
        os.utime(path, (0, 0))
    monkeypatch.setattr(store, "LIMIT", 0)
    machine.turn_to("other")
    assert machine.value() == 1
    assert set(machine.objects) == {*reused, strangers[0]}
    assert strangers[1].exists() and not unused.folder.parent.exists()


@needs_avx2
def test_an_edit_leaves_no_stale_kernels_for_the_glue_to_load(machine):
    stale = machine.build(capability="AVX2").kernels("AVX2")
    machine.write("csrc/cpu/more.cpp", "")
    machine.build()
    assert not stale.exists()


def test_a_damaged_stamp_is_written_again(machine):
    stamp = machine.find().folder / "stamp.json"
    whole = stamp.read_text()
    listed = whole.replace('"checksums": {', '"checksums": [{').replace("},", "}],")
    for text in ("", "[]", "7", "{}", '{"other": 1}', listed):
        stamp.write_text(text)
        machine.find()
        assert stamp.read_text() == whole


def test_a_wheel_may_be_stripped_but_not_cut_short(machine):
    wheel = machine.build(is_wheel=True)
    size = wheel.glue.stat().st_size
    subprocess.run(["strip", wheel.glue], check=True)
    assert wheel.glue.stat().st_size < size and machine.find_warm() == wheel
    os.truncate(wheel.glue, wheel.glue.stat().st_size - 1)
    machine.set(CXX="no-such-compiler")
    with pytest.raises(BuildError, match=r"are damaged.*Install toy again"):
        machine.find()


def test_a_read_only_cache_serves_and_says_when_it_cannot(machine):
    built = machine.find()
    code = f"""
        import os, pathlib
        from opforge.templates.runtime import finder, package
        toy = package.Package(pathlib.Path({str(machine.package.folder)!r}))
        assert not os.access({str(built.folder / "lock")!r}, os.W_OK)
        print(finder.find(toy, "DEFAULT").folder)
        os.environ["CXXFLAGS"] = "-g"
        print(finder.find(toy, "DEFAULT").folder)
        (toy.folder / "csrc/cpu/more.cpp").touch()
        finder.find(package.Package(toy.folder), "DEFAULT")
    """
    subprocess.run(["chmod", "-R", "a-w", machine.folder / "cache"], check=True)
    # Even root obeys permissions after PR_CAPBSET_DROP of CAP_DAC_OVERRIDE.
    prctl = ctypes.CDLL(None).prctl
    done = run_python(code, check=False, preexec_fn=lambda: prctl(24, 1, 0, 0, 0))
    subprocess.run(["chmod", "-R", "u+w", machine.folder / "cache"], check=True)
    assert done.stdout == f"{built.folder}\n" * 2, done.stderr
    assert "Permission denied" in done.stderr and "OPFORGE_CACHE" in done.stderr


@needs_avx2
@pytest.mark.parametrize("step", [Machine.find, Machine.build])
def test_another_instruction_set_leaves_the_files_in_use_alone(machine, step):
    built = step(machine)
    before = inodes(built.folder)
    step(machine, capability="AVX2")
    assert before.items() < inodes(built.folder).items()
    assert machine.find_warm() == built


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def is_free(lock):
    with lock.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_launchers_daemon_lives_on_without_the_lock(machine):
    pids = machine.folder / "pids"
    script = f'sleep 300 >/dev/null 2>&1 &\necho $! >>{pids}\nexec "$@"'
    machine.set(OPFORGE_COMPILER_LAUNCHER=machine.program("launcher", script))
    lock = machine.find().folder / "lock"
    daemons = pids.read_text().split()
    try:
        held = [
            p.resolve() for pid in daemons for p in Path(f"/proc/{pid}/fd").iterdir()
        ]
        assert all(map(is_running, daemons)) and lock not in held and is_free(lock)
    finally:
        for pid in daemons:
            os.kill(int(pid), signal.SIGKILL)


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (os.kill, signal.SIGTERM),
        (os.kill, signal.SIGHUP),
        (os.kill, signal.SIGKILL),
        (os.killpg, signal.SIGINT),
        (os.killpg, signal.SIGKILL),
    ],
)
def test_a_signal_stops_all_of_a_build(machine, send, number):
    ops = "library: lib\nops:\n- {func: f(Tensor x) -> Tensor, pointwise: return x}"
    project, pid = (
        write_project(machine.folder / "project", ops),
        machine.folder / "pid",
    )
    script = f"""
        case "$*" in *" -c "*) echo $$ >{pid}.new; mv {pid}.new {pid}; exec sleep 300
        esac
        exec c++ "$@"
    """
    machine.set(CXX=machine.program("slow", script), MAX_JOBS=1)
    with subprocess.Popen(
        [sys.executable, "-m", "opforge", "build", project],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: [signal.signal(n, signal.SIG_DFL) for n in (1, 2)],
        text=True,
    ) as build:
        wait_until(pid.exists)
        session = [
            path.name
            for path in Path("/proc").glob("[0-9]*")
            if session_of(int(path.name)) == build.pid
        ]
        send(build.pid, number)
        assert "Traceback" not in build.stderr.read()
    assert build.returncode and pid.read_text().strip() in session
    [lock] = project.glob("generated/lib/_build/*/lock")
    assert number == signal.SIGKILL or is_free(lock)
    wait_until(lambda: is_free(lock) and not any(map(is_running, session)))


def session_of(pid):
    try:
        return os.getsid(pid)
    except ProcessLookupError:
        return None


@needs_nvcc
@needs_avx2
def test_cuda_kernels_are_built_once_and_kept_where_there_is_no_nvcc(machine):
    machine.with_nvcc()
    machine.set(CXX=f"{machine.program('cacher', 'exec $*')} c++ -pipe")
    built = machine.build()
    before = inodes(built.folder)
    assert b".nv_fatbin" in built.glue.read_bytes() and machine.find_warm() == built
    machine.build(capability="AVX2")
    machine.set(CUDA_HOME=machine.folder / "none")
    machine.find("AVX512")
    machine.set(CXX="c++")
    assert machine.find_warm() == built
    assert before.items() < inodes(built.folder).items()


@needs_nvcc
def test_nvccs_settings_reach_it_and_are_part_of_the_identity(machine):
    log = machine.folder / "log"
    machine.with_nvcc()
    machine.write("csrc/cuda/op.cu", "__global__ void NAME() {}")
    machine.set(NVCC_CCBIN=machine.program("g++", f'echo "$@" >>{log}; exec c++ "$@"'))
    for name in ("first_kernel", "second_kernel"):
        machine.set(NVCC_APPEND_FLAGS=f"-DNAME={name}")
        assert name.encode() in machine.find().glue.read_bytes()
    assert "op.cu" in log.read_text()


@needs_nvcc
@pytest.mark.parametrize(
    ("settings", "script", "named"),
    [
        ({"NVCC_APPEND_FLAGS": "--use_fast_math"}, "", "--use_fast_math"),
        ({"NVCC_PREPEND_FLAGS": "--ftz true"}, "", "--ftz true"),
        ({"NVCC_APPEND_FLAGS": "-Xcompiler=-g,-Ofast"}, "", "-Ofast"),
        ({}, 'set -- "$@" --prec-div=false', "-prec_div=0"),
    ],
)
def test_nvcc_flags_that_change_results_are_refused(machine, settings, script, named):
    machine.with_nvcc(script)
    machine.set(**settings)
    with pytest.raises(BuildError, match=f"^{named} would change the ops' results"):
        machine.find()


def old_driver(machine):
    machine.monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    machine.monkeypatch.setattr(probes, "driver_version", lambda: (11, 4))


def unknown_gpu(machine):
    machine.set(TORCH_CUDA_ARCH_LIST="3.5")


def misspelt_gpu(machine):
    machine.set(TORCH_CUDA_ARCH_LIST="sm_80")


def new_compiler(machine):
    script = 'exec c++ -U__GNUC__ -D__GNUC__=99 "$@"'
    machine.set(NVCC_CCBIN=machine.program("g++", script))


@needs_nvcc
@pytest.mark.parametrize(
    ("mismatch", "named"),
    [
        (old_driver, "too new for the driver, which supports CUDA 11.4"),
        (unknown_gpu, "for the GPU, sm_35"),
        (misspelt_gpu, "cannot choose the GPUs"),
        (new_compiler, "too old for the C.. compiler: gcc versions later than"),
    ],
)
def test_a_mismatch_is_named_and_costs_only_cuda(machine, mismatch, named):
    machine.with_nvcc()
    mismatch(machine)
    assert machine.value() == 1
    with pytest.raises(BuildError, match=named) as caught:
        machine.build(is_wheel=True)
    assert str(caught.value) in machine.find_warm().why_no_cuda()


@needs_nvcc
def test_cuda_comes_once_a_mismatch_is_mended_and_stays_through_the_next(machine):
    machine.with_nvcc()
    for gpus, has_cuda in [("3.5", False), ("8.0", True), ("3.5", True)]:
        machine.set(TORCH_CUDA_ARCH_LIST=gpus)
        assert (b".nv_fatbin" in machine.find().glue.read_bytes()) == has_cuda


@pytest.mark.skipif(not toolchain.find_hipcc(), reason="there is no hipcc")
def test_a_hand_written_rocm_kernel_links_torchs_hip_libraries(machine, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.0")
    machine.set(PYTORCH_ROCM_ARCH="gfx90a")
    (machine.package.folder / "csrc/cuda/op.cu").unlink()
    machine.write(
        "csrc/handwritten/cuda/mine.cu",
        """
        #include <hip/hip_runtime.h>
        static_assert(USE_ROCM);
        extern "C" void in_c10_hip(), in_torch_hip();
        __global__ void mine() {}
        void call() { in_c10_hip(); in_torch_hip(); mine<<<1, 1>>>(); }
        """,
    )
    for name in ("c10_hip", "torch_hip"):
        command = ["cc", "-shared", "-xc", "-", "-o", machine.folder / f"lib{name}.so"]
        subprocess.run(command, input=f"void in_{name}() {{}}".encode(), check=True)
    machine.set(LIBRARY_PATH=machine.folder)
    glue = machine.find().glue.read_bytes()
    assert b"gfx90a" in glue and b"libc10_hip.so" in glue and b"libtorch_hip.so" in glue
