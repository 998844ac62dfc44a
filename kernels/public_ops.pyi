# Generated from the op table by `make generate`.
# fmt: off
# mypy: disable-error-code=overload-overlap
# pyright: reportOverlappingOverload=false
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, overload

from numpy import generic
from numpy.typing import NDArray

from dlbridge._tensor import Tensor
from dlbridge._typing import Column

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)
_Out = TypeVar("_Out", bound=_Array[Any] | Sequence[Any])
_Number: TypeAlias = complex | generic

# An op gives the type that the array's own operators give, which for a torch Parameter is Tensor.
class _Array(Protocol[_T_co]):
    @property
    def shape(self) -> Any: ...
    def __neg__(self) -> _T_co: ...

__all__ = [
    "abs", "acos", "acosh", "add", "all", "any", "argmax", "argmin", "asin", "asinh", "astype", "atan",
    "atan2", "atanh", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "ceil", "clip", "concat", "conj", "copy", "copysign", "cos",
    "cosh", "cross_entropy", "divide", "empty_like", "equal", "erf", "exp", "expm1", "floor",
    "floor_divide", "full_like", "gelu", "greater", "greater_equal", "hypot", "imag", "isfinite", "isinf",
    "isnan", "less", "less_equal", "log", "log10", "log1p", "log2", "log_softmax", "logaddexp",
    "logical_and", "logical_not", "logical_or", "logical_xor", "logsumexp", "matmul", "max", "maximum",
    "mean", "min", "minimum", "multiply", "negative", "nextafter", "not_equal", "ones_like", "positive",
    "pow", "prod", "real", "reciprocal", "relu", "remainder", "round", "rsqrt", "sigmoid", "sign",
    "signbit", "sin", "sinh", "softmax", "sqrt", "square", "stack", "std", "subtract", "sum", "tan", "tanh",
    "trunc", "var", "where", "zeros_like",
]

class _Op1(Protocol):
    @overload
    def __call__(self, x: Any, /, out: _Out) -> _Out: ...
    @overload
    def __call__(self, x: NDArray[Any], /, out: None = None) -> NDArray[Any]: ...
    @overload
    def __call__(self, x: Column, /, out: None = None) -> Tensor: ...
    @overload
    def __call__(self, x: _Array[_T], /, out: None = None) -> _T: ...
    @overload
    def __call__(self, x: Any, /, out: Any = None) -> Any: ...

abs: _Op1
acos: _Op1
acosh: _Op1
asin: _Op1
asinh: _Op1
atan: _Op1
atanh: _Op1
bitwise_invert: _Op1
ceil: _Op1
conj: _Op1
cos: _Op1
cosh: _Op1
erf: _Op1
exp: _Op1
expm1: _Op1
floor: _Op1
gelu: _Op1
imag: _Op1
isfinite: _Op1
isinf: _Op1
isnan: _Op1
log: _Op1
log10: _Op1
log1p: _Op1
log2: _Op1
logical_not: _Op1
negative: _Op1
positive: _Op1
real: _Op1
reciprocal: _Op1
relu: _Op1
round: _Op1
rsqrt: _Op1
sigmoid: _Op1
sign: _Op1
signbit: _Op1
sin: _Op1
sinh: _Op1
sqrt: _Op1
square: _Op1
tan: _Op1
tanh: _Op1
trunc: _Op1

class _Op2(Protocol):
    @overload
    def __call__(self, x1: Any, x2: Any, /, out: _Out) -> _Out: ...
    @overload
    def __call__(self, x1: _Number, x2: NDArray[Any], /, out: None = None) -> NDArray[Any]: ...
    @overload
    def __call__(self, x1: _Number, x2: Column, /, out: None = None) -> Tensor: ...
    @overload
    def __call__(self, x1: _Number, x2: _Array[_T], /, out: None = None) -> _T: ...
    @overload
    def __call__(self, x1: NDArray[Any], x2: Any, /, out: None = None) -> NDArray[Any]: ...
    @overload
    def __call__(self, x1: Column, x2: Any, /, out: None = None) -> Tensor: ...
    @overload
    def __call__(self, x1: _Array[_T], x2: Any, /, out: None = None) -> _T: ...
    @overload
    def __call__(self, x1: Any, x2: Any, /, out: Any = None) -> Any: ...

add: _Op2
atan2: _Op2
bitwise_and: _Op2
bitwise_left_shift: _Op2
bitwise_or: _Op2
bitwise_right_shift: _Op2
bitwise_xor: _Op2
copysign: _Op2
divide: _Op2
equal: _Op2
floor_divide: _Op2
greater: _Op2
greater_equal: _Op2
hypot: _Op2
less: _Op2
less_equal: _Op2
logaddexp: _Op2
logical_and: _Op2
logical_or: _Op2
logical_xor: _Op2
matmul: _Op2
maximum: _Op2
minimum: _Op2
multiply: _Op2
nextafter: _Op2
not_equal: _Op2
pow: _Op2
remainder: _Op2
subtract: _Op2

class _Op3(Protocol):
    @overload
    def __call__(self, x: Any, /, *, axis: Any = None, keepdims: Any = False, out: _Out) -> _Out: ...
    @overload
    def __call__(self, x: NDArray[Any], /, *, axis: Any = None, keepdims: Any = False, out: None = None) -> NDArray[Any]: ...
    @overload
    def __call__(self, x: Column, /, *, axis: Any = None, keepdims: Any = False, out: None = None) -> Tensor: ...
    @overload
    def __call__(self, x: _Array[_T], /, *, axis: Any = None, keepdims: Any = False, out: None = None) -> _T: ...
    @overload
    def __call__(self, x: Any, /, *, axis: Any = None, keepdims: Any = False, out: Any = None) -> Any: ...

all: _Op3
any: _Op3
argmax: _Op3
argmin: _Op3
logsumexp: _Op3
max: _Op3
mean: _Op3
min: _Op3

class _Op4(Protocol):
    @overload
    def __call__(self, x: Any, dtype: Any, /, *, copy: Any = True, device: Any = None, out: _Out) -> _Out: ...
    @overload
    def __call__(self, x: NDArray[Any], dtype: Any, /, *, copy: Any = True, device: Any = None, out: None = None) -> NDArray[Any]: ...
    @overload
    def __call__(self, x: Column, dtype: Any, /, *, copy: Any = True, device: Any = None, out: None = None) -> Tensor: ...
    @overload
    def __call__(self, x: _Array[_T], dtype: Any, /, *, copy: Any = True, device: Any = None, out: None = None) -> _T: ...
    @overload
    def __call__(self, x: Any, dtype: Any, /, *, copy: Any = True, device: Any = None, out: Any = None) -> Any: ...

astype: _Op4

class _Op5(Protocol):
    @overload
    def __call__(self, x: Any, /, min: Any = None, max: Any = None, *, out: _Out) -> _Out: ...
    @overload
    def __call__(self, x: NDArray[Any], /, min: Any = None, max: Any = None, *, out: None = None) -> NDArray[Any]: ...
    @overload
    def __call__(self, x: Column, /, min: Any = None, max: Any = None, *, out: None = None) -> Tensor: ...
    @overload
    def __call__(self, x: _Array[_T], /, min: Any = None, max: Any = None, *, out: None = None) -> _T: ...
    @overload
    def __call__(self, x: Any, /, min: Any = None, max: Any = None, *, out: Any = None) -> Any: ...

clip: _Op5

class _Op6(Protocol):
    @overload
    def __call__(self, arrays: Any, /, *, axis: Any = 0, out: _Out) -> _Out: ...
    @overload
    def __call__(self, arrays: Sequence[NDArray[Any]], /, *, axis: Any = 0, out: None = None) -> NDArray[Any]: ...
    @overload
    def __call__(self, arrays: Sequence[Column], /, *, axis: Any = 0, out: None = None) -> Tensor: ...
    @overload
    def __call__(self, arrays: Sequence[_Array[_T]], /, *, axis: Any = 0, out: None = None) -> _T: ...
    @overload
    def __call__(self, arrays: Any, /, *, axis: Any = 0, out: Any = None) -> Any: ...

concat: _Op6
stack: _Op6

class _Op7(Protocol):
    @overload
    def __call__(self, x: Any, /, *, layout: Any = None, out: _Out) -> _Out: ...
    @overload
    def __call__(self, x: NDArray[Any], /, *, layout: Any = None, out: None = None) -> NDArray[Any]: ...
    @overload
    def __call__(self, x: Column, /, *, layout: Any = None, out: None = None) -> Tensor: ...
    @overload
    def __call__(self, x: _Array[_T], /, *, layout: Any = None, out: None = None) -> _T: ...
    @overload
    def __call__(self, x: Any, /, *, layout: Any = None, out: Any = None) -> Any: ...

copy: _Op7

class _Op8(Protocol):
    @overload
    def __call__(self, logits: Any, labels: Any, /, *, reduction: Any = 'mean', ignore_index: Any = None, out: _Out) -> _Out: ...
    @overload
    def __call__(self, logits: NDArray[Any], labels: Any, /, *, reduction: Any = 'mean', ignore_index: Any = None, out: None = None) -> NDArray[Any]: ...
    @overload
    def __call__(self, logits: Column, labels: Any, /, *, reduction: Any = 'mean', ignore_index: Any = None, out: None = None) -> Tensor: ...
    @overload
    def __call__(self, logits: _Array[_T], labels: Any, /, *, reduction: Any = 'mean', ignore_index: Any = None, out: None = None) -> _T: ...
    @overload
    def __call__(self, logits: Any, labels: Any, /, *, reduction: Any = 'mean', ignore_index: Any = None, out: Any = None) -> Any: ...

cross_entropy: _Op8

class _Op9(Protocol):
    @overload
    def __call__(self, x: Any, /, *, dtype: Any = None, device: Any = None, out: _Out) -> _Out: ...
    @overload
    def __call__(self, x: NDArray[Any], /, *, dtype: Any = None, device: Any = None, out: None = None) -> NDArray[Any]: ...
    @overload
    def __call__(self, x: Column, /, *, dtype: Any = None, device: Any = None, out: None = None) -> Tensor: ...
    @overload
    def __call__(self, x: _Array[_T], /, *, dtype: Any = None, device: Any = None, out: None = None) -> _T: ...
    @overload
    def __call__(self, x: Any, /, *, dtype: Any = None, device: Any = None, out: Any = None) -> Any: ...

empty_like: _Op9
ones_like: _Op9
zeros_like: _Op9

class _Op10(Protocol):
    @overload
    def __call__(self, x: Any, /, fill_value: Any, *, dtype: Any = None, device: Any = None, out: _Out) -> _Out: ...
    @overload
    def __call__(self, x: NDArray[Any], /, fill_value: Any, *, dtype: Any = None, device: Any = None, out: None = None) -> NDArray[Any]: ...
    @overload
    def __call__(self, x: Column, /, fill_value: Any, *, dtype: Any = None, device: Any = None, out: None = None) -> Tensor: ...
    @overload
    def __call__(self, x: _Array[_T], /, fill_value: Any, *, dtype: Any = None, device: Any = None, out: None = None) -> _T: ...
    @overload
    def __call__(self, x: Any, /, fill_value: Any, *, dtype: Any = None, device: Any = None, out: Any = None) -> Any: ...

full_like: _Op10

class _Op11(Protocol):
    @overload
    def __call__(self, x: Any, /, axis: Any = -1, *, out: _Out) -> _Out: ...
    @overload
    def __call__(self, x: NDArray[Any], /, axis: Any = -1, *, out: None = None) -> NDArray[Any]: ...
    @overload
    def __call__(self, x: Column, /, axis: Any = -1, *, out: None = None) -> Tensor: ...
    @overload
    def __call__(self, x: _Array[_T], /, axis: Any = -1, *, out: None = None) -> _T: ...
    @overload
    def __call__(self, x: Any, /, axis: Any = -1, *, out: Any = None) -> Any: ...

log_softmax: _Op11
softmax: _Op11

class _Op12(Protocol):
    @overload
    def __call__(self, x: Any, /, *, axis: Any = None, dtype: Any = None, keepdims: Any = False, out: _Out) -> _Out: ...
    @overload
    def __call__(self, x: NDArray[Any], /, *, axis: Any = None, dtype: Any = None, keepdims: Any = False, out: None = None) -> NDArray[Any]: ...
    @overload
    def __call__(self, x: Column, /, *, axis: Any = None, dtype: Any = None, keepdims: Any = False, out: None = None) -> Tensor: ...
    @overload
    def __call__(self, x: _Array[_T], /, *, axis: Any = None, dtype: Any = None, keepdims: Any = False, out: None = None) -> _T: ...
    @overload
    def __call__(self, x: Any, /, *, axis: Any = None, dtype: Any = None, keepdims: Any = False, out: Any = None) -> Any: ...

prod: _Op12
sum: _Op12

class _Op13(Protocol):
    @overload
    def __call__(self, x: Any, /, *, axis: Any = None, correction: Any = 0.0, keepdims: Any = False, out: _Out) -> _Out: ...
    @overload
    def __call__(self, x: NDArray[Any], /, *, axis: Any = None, correction: Any = 0.0, keepdims: Any = False, out: None = None) -> NDArray[Any]: ...
    @overload
    def __call__(self, x: Column, /, *, axis: Any = None, correction: Any = 0.0, keepdims: Any = False, out: None = None) -> Tensor: ...
    @overload
    def __call__(self, x: _Array[_T], /, *, axis: Any = None, correction: Any = 0.0, keepdims: Any = False, out: None = None) -> _T: ...
    @overload
    def __call__(self, x: Any, /, *, axis: Any = None, correction: Any = 0.0, keepdims: Any = False, out: Any = None) -> Any: ...

std: _Op13
var: _Op13

class _Op14(Protocol):
    @overload
    def __call__(self, condition: Any, x1: Any, x2: Any, /, out: _Out) -> _Out: ...
    @overload
    def __call__(self, condition: NDArray[Any], x1: Any, x2: Any, /, out: None = None) -> NDArray[Any]: ...
    @overload
    def __call__(self, condition: Column, x1: Any, x2: Any, /, out: None = None) -> Tensor: ...
    @overload
    def __call__(self, condition: _Array[_T], x1: Any, x2: Any, /, out: None = None) -> _T: ...
    @overload
    def __call__(self, condition: Any, x1: Any, x2: Any, /, out: Any = None) -> Any: ...

where: _Op14
