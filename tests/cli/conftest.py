import pytest

from cli_node import FileNode
from memqos import discovery
from memqos import survey as surveying
from memqos.node import Kernel


@pytest.fixture
def node(tmp_path_factory, monkeypatch):
    """Neither this machine's kubelet nor its kernel has a say."""
    monkeypatch.setattr(discovery, "find_kubelet", lambda: None)
    monkeypatch.setattr(surveying, "probe_kernel", lambda _mount: Kernel("6.1"))
    return FileNode(tmp_path_factory.mktemp("n"))  # A socket's path has to be short.
