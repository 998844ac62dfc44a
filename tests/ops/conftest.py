import numpy as np
import pytest
from ops_support import Device


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cpu":
        return Device("cpu", lambda x: x, np.asarray)
    cuda = request.getfixturevalue("cuda")
    return Device("cuda", cuda.cupy, cuda.read)
