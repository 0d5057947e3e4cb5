"""The Triton kernels, as far as they can be checked without a GPU, and at full size with one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from eccomamba_app.network.selective_scan import check, cuda
from tests.network.selective_scan.ahead_of_time import compiling

PAPER = [(56, 192), (28, 384), (14, 768), (7, 1536)]
H100 = 132  # multiprocessors
no_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_values_and_gradients_in_the_interpreter():
    done = subprocess.run(
        [sys.executable, "-m", "tests.network.selective_scan.interpreted"],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("capability", "dtype", "n"),
    [(80, torch.float32, 16), (80, torch.float16, 4), (90, torch.bfloat16, 16)],
    ids=str,
)
def test_the_kernels_compile(capability, dtype, n):
    x = check.example(1, 8, 8, 192, n, 6, dtype)
    x.u.requires_grad_()
    with compiling(capability) as compiled:
        cuda.scan(x).sum().backward()
    assert [kernel.name for kernel in compiled] == ["summarise", "forward", "summarise", "backward"]
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert f".target sm_{capability}" in kernel.asm["ptx"]


@pytest.mark.parametrize(("side", "d"), PAPER)
def test_one_slice_gives_every_scheduler_a_warp(side, d):
    plan = cuda.plan(1, side * side, d, 16, H100)
    assert 4 * plan.blocks * plan.chunks >= 4 * H100


def test_chunks_cover_the_sequence_and_none_is_empty():
    for batch in (1, 24, 1000):
        for length in (*range(1, 300), 3136, 128 * 128, 512 * 512):
            plan = cuda.plan(batch, length, 192, 16, H100)
            assert (plan.chunks - 1) * plan.steps < length <= plan.chunks * plan.steps


@no_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("side", "d"), PAPER)
def test_paper_sizes_on_cuda(side, d, dtype):
    check.compare(cuda.scan, check.example(1, side, side, d, 16, d // 32, dtype, "cuda"), gradients=True)


@no_cuda
@pytest.mark.parametrize("side", [7, 28])
def test_large_batches_on_cuda_are_right_and_repeatable(side):
    x = check.example(600, side, side, 16, 4, device="cuda")
    check.compare(cuda.scan, x, gradients=True)
    assert torch.equal(cuda.scan(x), cuda.scan(x))
