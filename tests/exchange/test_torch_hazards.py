"""State that a torch tensor has and its memory does not show."""

import contextlib
import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad

import dlbridge as db


def through_a_tensor(x, **keywords):
    return np.asarray(db.from_dlpack(x, **keywords))


@pytest.fixture(params=[db.to_numpy, through_a_tensor])
def share(request):
    return request.param


def reuse_freed_memory(like):
    gc.collect(0)
    return [torch.full_like(like, -1) for _ in range(8)]


def with_storage_of(nbytes, x):
    x.untyped_storage().resize_(nbytes)
    return x


def fake():
    with FakeTensorMode():
        return torch.ones(3)


class Wrapper(torch.Tensor):
    """What DTensor is: a shape with no memory."""

    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (3,))

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


class Scaled(torch.Tensor):
    """Has memory, which its operators reinterpret."""

    __torch_dispatch__ = classmethod(lambda *_: NotImplemented)


class Private(torch.Tensor):
    def __dlpack__(self, **_):
        raise RuntimeError("not for export")


class ShowsItsTranspose(torch.Tensor):
    def __dlpack__(self, **keywords):
        return self.as_subclass(torch.Tensor).T.__dlpack__(**keywords)


class Guarded(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ == "__dlpack__":
            raise RuntimeError("not for export")
        return super().__torch_function__(function, types, args, kwargs)


UNSHAREABLE = {
    "fake": (fake, "redefines torch's operators"),
    "wrapper subclass": (Wrapper, "redefines torch's operators"),
    "dispatch subclass": (lambda: torch.Tensor._make_subclass(Scaled, torch.ones(3)), "redefines"),
    "masked": (lambda: torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False])), "redefines"),
    "own __dlpack__": (lambda: torch.ones(3).as_subclass(Private), "not for export"),
    "other layout": (lambda: torch.ones(2, 2).as_subclass(ShowsItsTranspose), "other memory"),
    "__torch_function__": (lambda: torch.ones(3).as_subclass(Guarded), "not for export"),
    "freed": (lambda: with_storage_of(0, torch.ones(3)), "freed"),
    "view of freed": (lambda: with_storage_of(0, torch.ones(300)[100:]), "freed"),
    "zero tensor": (lambda: torch._efficientzerotensor(3), "no memory"),
    "sparse": (lambda: torch.eye(2).to_sparse(), "to_dense"),
    "compressed sparse": (lambda: torch.eye(2).to_sparse_csr(), "to_dense"),
    "meta": (lambda: torch.ones(3, device="meta"), "meta tensor"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), "unbind"),
    "quantized": (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.quint8), "dequantize"),
    "bits": (lambda: torch.ones(2, dtype=torch.uint8).view(torch.bits8), "bits8"),
}


@pytest.mark.parametrize("copy", [False, None, True])
@pytest.mark.parametrize("kind", UNSHAREABLE)
def test_refused_in_one_line(share, kind, copy):
    make, message = UNSHAREABLE[kind]
    with warnings.catch_warnings(action="ignore"):
        x = make()
    with pytest.raises(BufferError) as refusal:
        share(x, copy=copy)
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[-2:], lambda x: x[::1000], lambda x: x[5]])
@pytest.mark.parametrize("nbytes", [0, 16])
@pytest.mark.parametrize(
    "use",
    [
        db.to_numpy,
        db.from_dlpack,
        db.require,
        db.sum,
        lambda x: db.to_numpy(x, copy=True),
        lambda x: db.add(1, np.ones(x.shape, np.float32), out=x),
        db.fuse(lambda x: x * 2 + 1),
        db.wrap(np.sum, "numpy"),
    ],
)
def test_shrunk_storage_is_refused(use, nbytes, view):
    x = view(torch.ones(1 << 16))
    with pytest.raises(BufferError, match="freed"):
        use(with_storage_of(nbytes, x))
    use(with_storage_of(4 << 16, x).fill_(1))


def test_what_is_left_of_a_shrunk_storage_is_shared(share):
    assert share(with_storage_of(16, torch.arange(1000.0)[:4])).tolist() == [0, 1, 2, 3]


def test_shape_left_by_a_refused_resize(share):
    x = torch.ones(4)
    _shared = share(x)
    with contextlib.suppress(RuntimeError):
        x.resize_(1 << 16)
    if x.numel() == 4:
        pytest.skip("this torch keeps the old shape")
    with pytest.raises(BufferError, match="shrunk"):
        share(x)


NARROW_INTEGERS = [getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in range(1, 8)]


@pytest.mark.parametrize("dtype", NARROW_INTEGERS, ids=str)
def test_integers_narrower_than_their_byte(share, dtype):
    x = torch.tensor([1, 0], dtype=torch.uint8).view(dtype)
    for use in (share, lambda x: share(x, copy=True), db.negative):
        with pytest.raises(BufferError, match=rf"{dtype}; pass x.view\(torch.uint8\)"):
            use(x)
    assert share(x.view(torch.uint8)).tolist() == [1, 0]


@pytest.mark.parametrize(("lazy", "values"), [(torch.conj, [1 - 2j]), (lambda z: z.conj().imag, [-2])])
def test_lazy_sign(share, lazy, values):
    x = lazy(torch.tensor([1 + 2j]))
    with pytest.raises(BufferError, match="copy=None"):
        share(x)
    assert share(x, copy=None).tolist() == values


def test_plain_subclass_is_shared(share):
    x = torch.arange(3).as_subclass(type("Tagged", (torch.Tensor,), {}))
    assert share(x).ctypes.data == x.data_ptr()


def test_lazy_clone_is_not_written_through(share):
    original = torch.zeros(3)
    share(torch._lazy_clone(original))[0] = 1
    assert original.tolist() == [0, 0, 0]


@pytest.mark.parametrize("copy", [False, None, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradient_is_never_cut_silently(share, mode, copy):
    weight = torch.nn.Parameter(torch.ones(2))
    for x in (weight, weight * 1):
        with pytest.raises(BufferError, match=r"\.detach\(\)"):
            share(x, copy=copy)
        with mode():
            assert (share(x, copy=copy).ctypes.data == x.data_ptr()) == (not copy)


def test_forward_mode_dual(share):
    with forward_ad.dual_level():
        with torch.no_grad(), pytest.raises(BufferError, match="tangent"):
            share(forward_ad.make_dual(torch.ones(2), torch.ones(2)))
        assert share(torch.ones(2)).tolist() == [1, 1]


def test_later_change_of_layout_is_not_seen():
    x = torch.zeros(2, 3)
    tensor = db.from_dlpack(x)
    x.t_()
    assert (tensor.shape, tensor.strides) == ((2, 3), (3, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("replace", [lambda x, other: setattr(x, "data", other), torch.Tensor.set_])
def test_replaced_storage_stays_alive(share, replace, dtype):
    x = torch.full((256,), 7, dtype=dtype)
    shared = share(x)
    replace(x, torch.zeros(256, dtype=dtype))
    _reused = reuse_freed_memory(x)
    assert (shared == 7).all()


def test_consumer_does_not_keep_the_graph_alive():
    x = torch.ones(2, requires_grad=True) * 2
    alive = weakref.ref(x)
    with torch.no_grad():
        _shared = db.to_numpy(x)
    del x
    assert alive() is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_shared_storage_cannot_be_resized(share, dtype, requires_grad):
    x = torch.ones(4, dtype=dtype, requires_grad=requires_grad)
    with torch.no_grad():
        _shared = share(x[1:])
    with pytest.raises(RuntimeError, match="not resizable"):
        x.detach().resize_(1000)


@pytest.mark.parametrize("publish", [db.Tensor.__dlpack__, memoryview, db.to_numpy, db.to_torch])
def test_tensor_pins_the_storage_that_it_read(publish):
    x = torch.ones(4)
    first, tensor = x.detach(), db.from_dlpack(x)
    x.set_(torch.ones(4))
    _published = publish(tensor)
    x.resize_(1000)
    with pytest.raises(RuntimeError, match="not resizable"):
        first.resize_(1000)


@pytest.mark.parametrize(
    "use", [db.from_dlpack, db.require, db.negative, lambda x: db.to_numpy(x, copy=True)]
)
def test_what_hands_out_no_address_pins_nothing(use):
    x = torch.ones(4)
    _result = use(x)
    assert x.untyped_storage().resizable()


@pytest.mark.parametrize(
    "use",
    [
        lambda tensor: tensor.data_ptr,
        lambda tensor: tensor[1:].item(),
        lambda tensor: tensor + 1,
        lambda tensor: db.from_dlpack(tensor, copy=True),
        db.Tensor.__dlpack__,
        db.to_numpy,
        db.to_torch,
        db.require,
        memoryview,
    ],
)
def test_tensor_whose_memory_has_moved(use):
    x = torch.ones(2)
    tensor = db.from_dlpack(x)
    x.resize_(1 << 16)
    with pytest.raises(BufferError, match="moved or freed"):
        use(tensor)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: db.add(x, 1, out=x),
        lambda x: db.add(x, 1, out=db.from_dlpack(x)),
        lambda x: db.from_dlpack(x).__setitem__(0, 5),
        lambda x: db.require(x, writable=True),
    ],
    ids=["out", "Tensor as out", "assignment", "require"],
)
def test_write_to_a_tensor_saved_for_backward(write):
    weight, saved = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (weight * saved).sum()
    write(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
