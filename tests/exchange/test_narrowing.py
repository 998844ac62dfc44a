"""The one-pass cast from 64 bits to 32, in each version that this processor can run."""

import ctypes
import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest

import dlbridge as db

BRIDGE = Path(__file__).parents[2] / "bridge"
VERSIONS = {"narrow_anywhere": "1"}
if platform.machine() == "x86_64":
    VERSIONS["narrow_with_avx2"] = '__builtin_cpu_supports("avx2")'
    VERSIONS["narrow_with_avx512"] = '__builtin_cpu_supports("avx512f")'
CASTS = {"int64": "int32", "uint64": "uint32", "float64": "float32"}
EDGES = [np.nan, np.inf, -np.inf, -0.0, 1e300, 1e-300, 1e-40, 1 + 2.0**-24, 1 + 3 * 2.0**-24]


def values(dtype, count):
    random = np.random.default_rng(count)
    if dtype == "float64":
        return random.choice([*EDGES, *random.normal(size=50)], count)
    limits = np.iinfo(CASTS[dtype])
    pool = [limits.min, limits.max, *random.integers(limits.min, limits.max, 50).tolist()]
    return random.choice(np.array(pool, dtype), count)


def expected_bytes(x):
    with np.errstate(over="ignore"):
        return x.astype(CASTS[x.dtype.name]).tobytes()


@pytest.fixture(scope="module", params=VERSIONS)
def narrow(request, tmp_path_factory):
    library = tmp_path_factory.mktemp("narrowing") / "version.so"
    source = f"""
        #include "include/dlbridge_dlpack.h"
        #include "narrowing.h"
        void *version(void) {{ return {VERSIONS[request.param]} ? {request.param} : 0; }}
    """
    flags = ["-O2", "-fopenmp-simd", "-fpeel-loops", "-shared", "-fPIC", f"-I{BRIDGE}"]
    subprocess.run(["cc", *flags, "-xc", "-", "-o", library], input=source, text=True, check=True)
    address = ctypes.CFUNCTYPE(ctypes.c_void_p)(("version", ctypes.CDLL(library)))()
    if not address:
        pytest.skip("this processor lacks those instructions")
    pointer = ctypes.c_void_p
    function = ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer, ctypes.c_int64, ctypes.c_int, ctypes.c_uint8)

    def call(x, streams):
        target = db.to_numpy(np.full(4 * x.size + 64, 7, "uint8"), copy=True)  # aligned
        fits = function(address)(
            x.ctypes.data, target.ctypes.data, x.size, streams, "iuf".index(x.dtype.kind)
        )
        assert (target[-64:] == 7).all()
        return target[:-64].tobytes() if fits else None

    return call


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("dtype", CASTS)
def test_each_version_agrees_with_numpy(narrow, dtype, streams):
    for count in range(1, 70):
        x = values(dtype, count + 1)[1:]
        assert narrow(x, streams) == expected_bytes(x)


@pytest.mark.parametrize(
    ("dtype", "value"), [("int64", 2**31), ("int64", -(2**31) - 1), ("int64", -(2**63)), ("uint64", 2**32)]
)
def test_each_version_finds_a_large_integer_anywhere(narrow, dtype, value):
    for position in range(37):
        x = values(dtype, 37)
        x[position] = value
        assert narrow(x, False) is None


@pytest.mark.parametrize("count", [16_384, 16_385, 131_077, 3_200_003])
@pytest.mark.parametrize("dtype", CASTS)
def test_a_conversion_in_chunks_agrees_with_numpy(dtype, count):
    x = values(dtype, count)
    assert db.to_numpy(x, dtype=CASTS[dtype], copy=None).tobytes() == expected_bytes(x)
