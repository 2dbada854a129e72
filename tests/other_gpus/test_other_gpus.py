"""Every kernel compiles for Ampere, Ada and Hopper, and fits their shared memory, with no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize(("capability", "kib"), [(80, 163), (89, 99), (90, 227)])
def test_every_kernel_compiles_and_fits(capability, kib):
    """A new kernel fails this until compile_kernels.py launches it."""
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    shared = json.loads(subprocess.check_output(command, env=environment))
    assert {"attend_narrow", "expand", "_mask_logits"} <= shared.keys()
    assert {name: size for name, size in shared.items() if size is None or size > kib * 1024} == {}
