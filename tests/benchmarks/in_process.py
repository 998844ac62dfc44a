import io
import os
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

from dlbridge import cli


def command(*arguments):
    """Run `dlbridge` in this process, at 80 columns, for its status, output and error output."""
    # Other tests rely on JAX's default of 32 bits, whoever imports it first.
    with (
        mock.patch.dict(os.environ, COLUMNS="80", JAX_ENABLE_X64="0"),
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(io.StringIO()) as errors,
    ):
        status = cli.main([str(argument) for argument in arguments])
    return status, output.getvalue(), errors.getvalue()
