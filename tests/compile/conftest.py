import pytest


@pytest.fixture(params=[False, True], ids=["tuned", "plain"])
def plain(request):
    return request.param
