"""Our DLPack declarations against the upstream header, as torch ships it."""

import re
import subprocess
from pathlib import Path

import pytest
import torch

import dlbridge as db

OURS = Path(db.get_include()) / "dlbridge_dlpack.h"
UPSTREAM = Path(torch.__file__).parent / "include" / "ATen" / "dlpack.h"
pytestmark = pytest.mark.skipif(
    "DLPackExchangeAPI" not in UPSTREAM.read_text(),
    reason="this torch ships an older DLPack header than ours",
)
FIELDS = {
    "DLPackVersion": "major minor",
    "DLDevice": "device_type device_id",
    "DLDataType": "code bits lanes",
    "DLTensor": "data device ndim dtype shape strides byte_offset",
    "DLManagedTensor": "dl_tensor manager_ctx deleter",
    "DLManagedTensorVersioned": "version manager_ctx deleter flags dl_tensor",
    "DLPackExchangeAPIHeader": "version prev_api",
    "DLPackExchangeAPI": "header managed_tensor_allocator managed_tensor_from_py_object_no_sync "
    "managed_tensor_to_py_object_no_sync dltensor_from_py_object_no_sync current_work_stream",
}


def describe(header, folder):
    """Each struct's size, each field's offset and mangled type, and each upstream constant."""
    constants = sorted(set(re.findall(r"\b(kDL\w+) =|#define (DLPACK_FLAG\w+)", UPSTREAM.read_text())))
    lines = [f'show("{name}", {name}, "");' for name in ["DLPACK_MAJOR_VERSION", *map("".join, constants)]]
    for struct, fields in FIELDS.items():
        lines.append(f'show("{struct}", sizeof({struct}), "");')
        lines += [
            f'show("{field}", offsetof({struct}, {field}), typeid(decltype({struct}::{field})).name());'
            for field in fields.split()
        ]
    source = f"""
        #include "{header}"
        #include <cstdio>
        #include <typeinfo>
        void show(const char* name, long number, const char* type) {{
            printf("%s %ld %s\\n", name, number, type);
        }}
        int main() {{ {" ".join(lines)} }}
    """
    subprocess.run(["c++", "-xc++", "-", "-o", folder / "describe"], input=source, text=True, check=True)
    return subprocess.check_output([folder / "describe"], text=True).splitlines()


def test_layout_types_and_constants_are_upstreams(tmp_path):
    ours = describe(OURS, tmp_path)
    assert ours == describe(UPSTREAM, tmp_path)
    assert {"DLTensor 48 ", "kDLCUDAManaged 13 ", "DLPACK_FLAG_BITMASK_IS_COPIED 2 "} <= set(ours)


@pytest.mark.parametrize("language", ["c", "c++"])
@pytest.mark.parametrize(
    "headers", [(OURS, UPSTREAM), (UPSTREAM, OURS)], ids=["ours first", "upstream first"]
)
def test_both_headers_can_be_included(language, headers):
    source = "".join(f'#include "{header}"\n' for header in headers) + "DLManagedTensorVersioned tensor;"
    subprocess.run(
        ["cc", f"-x{language}", "-fsyntax-only", "-Werror", "-"], input=source, text=True, check=True
    )
