"""Run the compiled kernels in the emulator.

Each run is a process of its own, since this one's Triton interprets kernels and cannot compile.
"""

import re

import pytest
import torch

from tests.kernels.versions import TRITONS, python

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the suite runs on the GPU")

PARTS = {"head": "head_tiles", "others": "not head_tiles"}
# sm_80 has no TMA, and neither has wgmma.
SAMPLE = "(head_tiles and 128x128x64-4w) or (layer_tiles and multi-SM-16x8) or step-gru"


def emulate(triton, arch, file, *options, **environment):
    """Gives how many tests passed."""
    command = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *options]
    output = python(triton, *command, f"tests/emulator/{file}", NLM_EMULATE=arch, **environment)
    assert "skipped" not in output
    return int(re.findall(r"(\d+) passed", output)[-1])


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("triton", TRITONS)
def test_every_tile_of_an_h100(triton, part):
    assert emulate(triton, "sm_90", "cases.py", "-k", PARTS[part]) >= 10


@pytest.mark.parametrize("triton, arch", [("oldest", "sm_80"), ("installed", "sm_120")])
def test_a_sample_on_other_gpus(triton, arch):
    assert emulate(triton, arch, "cases.py", "-k", SAMPLE) == 3


@pytest.mark.parametrize("triton", TRITONS)
def test_the_loss_on_a_t4(triton):
    assert emulate(triton, "sm_75", "cases.py", "-k", "cublas_route") == 2


def test_planted_faults_are_caught():
    assert emulate("oldest", "sm_90", "planted_faults.py", TRITON_DISABLE_LINE_INFO="0") >= 20
