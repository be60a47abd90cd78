import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from bnlab.peers import cudnn_api


@pytest.fixture(scope="session")
def mock_cudnn(tmp_path_factory):
    """The path of a stand-in for cuDNN 5.1 that works on host memory."""
    path = tmp_path_factory.mktemp("cudnn") / "libcudnn.so.5"
    source, headers = Path(__file__).with_name("mock_cudnn.cpp"), Path(cudnn_api.__file__).parent
    subprocess.run(["g++", "-O1", "-shared", "-fPIC", f"-I{headers}", source, "-o", path], check=True)
    return path


class HostArray(np.ndarray):
    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)


@pytest.fixture
def host_cupy(monkeypatch):
    """The little of CuPy that the cuDNN experiments use, on host memory, for the mock to read."""
    makers = {"asarray": np.array, "ones": np.ones, "full": np.full}
    cupy = SimpleNamespace(
        **{name: lambda *args, make=make: make(*args).view(HostArray) for name, make in makers.items()},
        ndarray=HostArray,
        asnumpy=np.asarray,
        cuda=SimpleNamespace(
            get_current_stream=lambda: SimpleNamespace(ptr=0),
            runtime=SimpleNamespace(memGetInfo=lambda: (2**30, 2**30)),
        ),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
