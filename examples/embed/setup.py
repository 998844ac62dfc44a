"""With dlbridge and setuptools installed: pip install --no-build-isolation examples/embed"""

from setuptools import Extension, setup

import dlbridge

setup(ext_modules=[Extension("running_total", ["running_total.c"], include_dirs=[dlbridge.get_include()])])
