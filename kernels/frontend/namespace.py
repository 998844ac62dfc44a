"""The ops by name, for the code that the op table itself imports: gradient rules and operators."""

from dlbridge.kernels.runtime._dispatch import Op


class _Namespace:
    def __getattr__(self, name: str) -> Op:
        from dlbridge.kernels.ops.table import OPS

        if name not in OPS:
            raise AttributeError(name)
        setattr(self, name, OPS[name])
        return OPS[name]


xp = _Namespace()
