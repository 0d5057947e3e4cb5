"""Values and gradients of each back end against the reference."""

from importlib.util import find_spec

import pytest
import torch

from eccomamba_app.network.selective_scan import backends, check, reference

no_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
no_mamba = pytest.mark.skipif(not find_spec("mamba_ssm"), reason="needs the mamba extra")


@pytest.fixture(
    params=[
        "numba on cpu",
        "chunked on cpu",
        pytest.param("triton on cuda", marks=no_cuda),
        pytest.param("chunked on cuda", marks=no_cuda),
        pytest.param("mamba-ssm on cuda", marks=[no_cuda, no_mamba]),
    ]
)
def backend(request):
    name, device = request.param.split(" on ")
    return backends.load(name), device


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        (2, 5, 7, 32, 4, None),
        (3, 8, 4, 96, 4, 6),  # whole chunks
        (1, 1, 19, 40, 4, 3),  # channels that do not fill a vector
        (1, 19, 1, 16, 4, 19),  # a rank of more than one vector
        (1, 3, 3, 16, 4, 48),
        (1, 3, 3, 16, 4, 49),  # too high a rank to fuse
        (1, 14, 14, 144, 16, 9),
        (2, 3, 6, 16, 19, 1),  # states that are no power of two
    ],
    ids=str,
)
def test_float32(backend, shape, gradients):
    scan, device = backend
    check.compare(scan, check.example(*shape, device=device), gradients)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("rank", [None, 5])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(backend, dtype, rank, gradients):
    scan, device = backend
    x = check.example(2, 9, 7, 48, 4, rank, dtype, device)
    assert scan(x).dtype == dtype
    check.compare(scan, x, gradients)


def test_one_pixel(backend):
    scan, device = backend
    check.compare(scan, check.example(1, 1, 1, 16, 4, device=device), gradients=False)


def test_any_memory_layout(backend):
    scan, device = backend
    x = check.example(2, 5, 4, 32, 4, rank=2, device=device)
    backwards = [part.permute(*reversed(range(part.ndim))).contiguous() for part in x]
    x = type(x)(*(part.permute(*reversed(range(part.ndim))) for part in backwards))
    check.compare(scan, x, gradients=False)
    check.compare(scan, x, gradients=True)


def test_a_memory_of_thousands_of_pixels_does_not_drift(backend):
    scan, device = backend
    x = check.example(1, 56, 56, 16, 4, device=device)
    slow = x._replace(u=x.u.abs(), B=x.B.abs(), C=x.C.abs(), delta_bias=x.D * 0 - 7, D=x.D * 0)
    check.compare(scan, slow, gradients=True)


@pytest.mark.parametrize("bias", [-200.0, 200.0])
def test_extreme_steps_stay_finite(backend, bias):
    scan, device = backend
    x = check.example(1, 6, 6, 16, 4, device=device)
    check.compare(scan, x._replace(A=50 * x.A, delta_bias=x.delta_bias + bias), gradients=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nan_spreads_along_its_own_channel_only(backend, dtype):
    scan, device = backend
    x = check.example(2, 6, 6, 16, 4, dtype=dtype, device=device)
    x.delta[0, 2, 3, 1, 5] = torch.nan
    assert torch.equal(scan(x).isnan(), reference.scan(x).isnan())


def test_autocast_and_a_broadcast_gradient(backend):
    scan, device = backend
    x = check.example(1, 6, 5, 32, 4, 2, torch.bfloat16, device)
    x.A.requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        y = scan(x)
    assert y.dtype == torch.bfloat16
    (found,), (expected,) = (torch.autograd.grad(each.sum(), x.A) for each in (y, reference.scan(x)))
    assert (found - expected).abs().max() < 0.02 * expected.abs().max()
