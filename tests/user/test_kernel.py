import pickle

import ml_dtypes
import numpy as np
import pytest

import dlbridge as db

AXPY = """
extern "C" __global__ void axpy(const float* __restrict__ x, float* y, float a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
"""
STORE = """
#include <cuda_fp16.h>
#include <cuda_bf16.h>
namespace app { template <class T> __global__ void store(T* out, T value) { *out = value; } }
"""
REVERSE = """
__global__ void reverse(float* x, int n) {
    extern __shared__ float tile[];
    for (int i = threadIdx.x; i < n; i += blockDim.x) tile[i] = x[i];
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = tile[n - 1 - i];
}
"""
axpy = db.kernel(AXPY, "axpy")
RAMP = np.arange(100, dtype=np.float32)


def test_parameter_types_come_from_the_compiler():
    source = """
    #include <cuda_fp16.h>
    #include <cuda_fp8.h>
    typedef const double* Input;
    enum class Mode : short { A };
    struct Box { int a; float b[3]; };
    struct Hidden;
    #define PAIR(T) T* p, T q
    __global__ void k(Input a, volatile unsigned* __restrict__ b, const __half2* c, Mode d, Box e, void* f,
                      const Hidden* g, PAIR(long long), float (*rows)[3],
                      __nv_fp8_e5m2* h, bool i, float** j) {}
    """
    assert db.kernel(source, "k").compile() == (
        *("const float64*", "uint32*", "const float16 x 2*", "int16", "struct of 16 bytes", "void*"),
        *(
            "const struct of 0 bytes*",
            "int64*",
            "int64",
            "float32*",
            "float8_e5m2*",
            "bool",
            "struct of 8 bytes*",
        ),
    )


@pytest.mark.parametrize("prefix", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_compile_errors_point_at_the_users_line(prefix, newline):
    source = prefix + newline.join(["// é", "__global__ void k(float* x) {", "  x[0] = missing;", "}"])
    with pytest.raises(db.CompileError, match=r'source\(3\): error: identifier "missing"') as caught:
        db.kernel(source, "k").compile()
    assert "dlbridge_signature" not in str(caught.value)


@pytest.mark.parametrize("include", ['"{folder}/real.cuh"', "<real.cuh>"])
def test_an_edited_header_is_read_again(tmp_path, include):
    source = f"#include {include.format(folder=tmp_path)}\n__global__ void k(Real* x) {{}}"
    options = [f"-I{tmp_path}"] if include.startswith("<") else []
    for c_type, expected in [("float", "float32*"), ("double", "float64*")]:
        (tmp_path / "real.cuh").write_text(f"typedef {c_type} Real;")
        assert db.kernel(source, "k", options=options).compile() == (expected,)


def test_an_unknown_name_is_reported():
    with pytest.raises(db.CompileError, match="no single __global__ function saxpy") as caught:
        db.kernel(AXPY, "saxpy").compile()
    assert "dlbridge_signature" not in str(caught.value)


@pytest.mark.parametrize(
    "name", ["", "k; int x", "k)>; //", "k<f(1)>", "k<int>, other<int>", "k\n#error", "k<", "1k"]
)
def test_a_name_cannot_be_code(name):
    with pytest.raises(ValueError, match="not a kernel's name"):
        db.kernel(AXPY, name)


@pytest.mark.parametrize(("first", "second"), [("torch", "cupy"), ("cupy", "torch")])
def test_it_runs_on_the_first_arrays_stream_and_orders_the_other(cuda, first, second):
    x, y = cuda.array(first, RAMP), cuda.array(second, np.zeros_like(RAMP))
    leading = cuda.stream(first)
    with cuda.using(leading), cuda.using(cuda.stream(second)), db.trace() as events:
        cuda.fill(y, 1)
        pickle.loads(pickle.dumps(axpy))[4, (32,)](x, y, 2, np.int64(100))
        np.testing.assert_array_equal(cuda.read(y), 2 * RAMP + 1)
    assert [event.kind for event in events] == ["wait", "launch", "wait"]
    assert f"{cuda.handle(leading):#x}" in events[1].what


@pytest.mark.parametrize(
    ("c_type", "dtype", "value"),
    [
        ("bool", "bool", True),
        ("signed char", "int8", -128),
        ("unsigned long long", "uint64", 2**64 - 1),
        ("double", "float64", 0.1),
        ("__half", "float16", 0.1),
        ("__nv_bfloat16", ml_dtypes.bfloat16, 3),
        ("float2", "complex64", 1 - 2j),
    ],
)
def test_templates_and_scalars(cuda, c_type, dtype, value):
    out = cuda.cupy(np.zeros(1, dtype))
    db.kernel(STORE, f"app::store<{c_type}>")[1, 1](out, value)
    np.testing.assert_array_equal(cuda.read(out), np.array([value], dtype))


def test_structs_null_pointers_and_options(cuda):
    source = """
    struct Line { float slope; int offset; };
    __global__ void k(float* out, Line line, const float* extra) {
        *out = line.slope * SCALE + line.offset + (extra ? *extra : 0);
    }"""
    kernel, out = db.kernel(source, "k", options=["-DSCALE=10"]), cuda.torch(np.zeros(1, "f"))
    kernel[1, 1](out, np.array((1.5, 4), "f4,i4")[()], None)
    assert cuda.read(out) == 19
    with pytest.raises(TypeError, match="needs 8 bytes, and got 4"):
        kernel[1, 1](out, b"1234", None)


@pytest.mark.parametrize("count", [100, 20_000])
def test_dynamic_shared_memory(cuda, count):
    x = cuda.torch(np.arange(count, dtype=np.float32))
    db.kernel(REVERSE, "reverse")[1, 32, 4 * count](x, count)
    np.testing.assert_array_equal(cuda.read(x), np.arange(count)[::-1])


def test_arguments_are_checked_before_anything_runs(cuda):
    x, y = cuda.torch(RAMP), cuda.torch(RAMP)
    frozen = db.broadcast_to(y, (2, 100))[0]
    cases = [
        ((x, y, 1.0), TypeError, "takes 4 arguments, and got 3"),
        (
            (cuda.cupy(RAMP.astype("f8")), y, 1.0, 100),
            TypeError,
            r"argument 1 of axpy \(const float32\*\) got float64",
        ),
        ((x, 7, 1.0, 100), TypeError, "needs an array"),
        ((x, y, x, 100), TypeError, "argument 3"),
        ((x, y, 1.0, 1.5), TypeError, "cannot take the float 1.5"),
        ((x, y, 1.0, 2**31), ValueError, "out of range"),
        ((x, y, 1e300, 100), ValueError, "out of range"),
        ((RAMP, y, 1.0, 100), ValueError, "is on cpu"),
        ((cuda.cupy(RAMP[::2]), y, 1.0, 50), ValueError, "compact"),
        ((x, frozen, 1.0, 100), ValueError, "read-only"),
        ((cuda.torch(RAMP).requires_grad_(), y, 1.0, 100), BufferError, "requires grad"),
        ((None, None, 1.0, 0), TypeError, "at least one array"),
    ]
    for arguments, error, message in cases:
        with pytest.raises(error, match=message):
            axpy[1, 128](*arguments)
    axpy[0, 128](x, y, 1.0, 100)
    np.testing.assert_array_equal(cuda.read(y), RAMP)
    axpy[1, 128](frozen, x, 1.0, 100)
    np.testing.assert_array_equal(cuda.read(x), 2 * RAMP)


def test_vector_pointers_need_alignment(cuda):
    kernel = db.kernel("__global__ void k(float4* x) { x->w = 7; }", "k")
    x = cuda.cupy(np.zeros(9, "f"))
    with pytest.raises(ValueError, match="aligned to 16"):
        kernel[1, 1](x[1:] if x.data.ptr % 16 == 0 else x[:8])
    with pytest.raises(TypeError, match="got int32"):
        kernel[1, 1](cuda.cupy(np.zeros(4, "i")))


def test_writes_bump_torchs_version_counter(cuda):
    x, y = cuda.torch(RAMP), cuda.torch(RAMP)
    before = x._version, y._version
    axpy[1, 128](x, y, 1.0, 100)
    assert (x._version - before[0], y._version - before[1]) == (0, 1)


@pytest.mark.two_devices
def test_arrays_on_two_devices_are_refused(cuda):
    with pytest.raises(ValueError, match="is on cuda:1, and the first array on cuda:0"):
        axpy[1, 128](cuda.torch(RAMP), cuda.torch(RAMP, 1), 1.0, 100)


@pytest.mark.parametrize(
    "configuration",
    [1, (1,), (1, 0), (1, 1025), (1, (32, 33)), (-1, 1), ((1, 70000), 1), (1.5, 1), (1, 1, -1), ((), 1)],
)
def test_bad_launch_sizes(configuration):
    with pytest.raises((TypeError, ValueError)):
        axpy[configuration]
