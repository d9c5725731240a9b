import hypothesis
import pytest
import torch

from support.projects import load_library

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None)
hypothesis.settings.load_profile("seeded")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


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


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("runtime", "library"):
            item.add_marker(pytest.mark.compiled)
