import pytest
from npu_host import NpuHost


@pytest.fixture
def host(root_bench, monkeypatch):
    return NpuHost(root_bench, monkeypatch)
