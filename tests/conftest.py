import hypothesis
import pytest
import torch

from support import load_library

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None)
hypothesis.settings.load_profile("seeded")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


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
def scalar_code():
    return load_library("scalar_code")


@pytest.fixture(scope="session")
def composites():
    return load_library("composites")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("runtime", "library"):
            item.add_marker(pytest.mark.compiled)
