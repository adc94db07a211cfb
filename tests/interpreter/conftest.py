import pytest


@pytest.fixture(autouse=True)
def only_interpreted(device):
    if device != "cpu":
        pytest.skip("this process compiles its kernels")
