import gc
import os

# Workers share the cores, and a thread that spins while it waits keeps another from its
# work. OpenMP reads this as torch is loaded.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import hypothesis
import pytest
import torch

from support.projects import load_library

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None)
hypothesis.settings.load_profile("seeded")

# The tests call every op, and compiling those side by side is quicker than one by one.
os.environ["OPFORGE_ON_DEMAND"] = "0"

needs_gpu = pytest.mark.gpu
LEFT_OUT = pytest.StashKey[int]()


# These send small tensors down the paths of huge ones. Each launch reads them.
CUDA_SETTINGS = {
    "cuda": {},
    "cuda-few-blocks": {"OPFORGE_CUDA_MAX_BLOCKS": "3"},
    "cuda-64-bit": {"OPFORGE_CUDA_FORCE_64BIT": "1"},
}


@pytest.fixture(
    params=["cpu", *(pytest.param(name, marks=needs_gpu) for name in CUDA_SETTINGS)]
)
def device(request, monkeypatch):
    if request.param == "cpu":
        return "cpu"
    for variable, value in CUDA_SETTINGS[request.param].items():
        monkeypatch.setenv(variable, value)
    return "cuda"


@pytest.fixture(params=[pytest.param("cuda", marks=needs_gpu)])
def cuda(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def returning_memory():
    """Other workers and child processes need what a large test leaves cached."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def samples():
    return load_library("samples")


@pytest.fixture(scope="session")
def checked():
    return load_library("checked")


@pytest.fixture(scope="session")
def scalar_code():
    return load_library("scalar_code")


@pytest.fixture(scope="session")
def shaped():
    return load_library("shaped")


@pytest.fixture(scope="session")
def scatters():
    return load_library("scatters")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def composites():
    return load_library("composites")


@pytest.fixture(scope="session")
def sized():
    return load_library("sized")


@pytest.fixture(scope="session")
def handwritten():
    return load_library("handwritten")


@pytest.fixture(scope="session")
def derived():
    return load_library("derived")


@pytest.fixture(scope="session")
def singular():
    return load_library("singular")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is left out without one")


def group_by_file(items):
    """Two workers in one file would each wait while the other compiles its kernels.

    The files that compile go first, so that short ones fill the time at the end.
    """
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    slow = {item.path for item in items if item.get_closest_marker("compiled")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.parent.name in ("runtime", "library"):
            item.add_marker(pytest.mark.compiled)
    if not torch.cuda.is_available():
        group_by_file(items)
    yield  # To -k and -m.
    if not torch.cuda.is_available():
        left_out = [item for item in items if item.get_closest_marker("gpu")]
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]
        config.hook.pytest_deselected(items=left_out)
        config.stash[LEFT_OUT] = len(left_out)
        # Under xdist, only the workers collect.
        getattr(config, "workeroutput", {})["left_out"] = len(left_out)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    if count := getattr(node, "workeroutput", {}).get("left_out"):
        node.config.stash[LEFT_OUT] = count


def pytest_terminal_summary(terminalreporter, config):
    if count := config.stash.get(LEFT_OUT, 0):
        terminalreporter.write_line(f"{count:,} tests need a GPU, and were not run.")
