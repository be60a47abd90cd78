import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _repeatable():
    torch = pytest.importorskip("torch", reason="bnlab.nn needs PyTorch")
    torch.manual_seed(0)
    # TF32 convolutions would turn a last-bit difference between two layers into one of 1e-3.
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield
