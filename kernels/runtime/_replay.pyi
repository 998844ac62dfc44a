from typing import Any

from numpy.typing import NDArray

from dlbridge._layout import Layout

def array_inside(whole: NDArray[Any], layout: Layout, offset: int) -> NDArray[Any]: ...
