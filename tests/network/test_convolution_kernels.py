import copy

import pytest
import torch

from eccomamba_app.network import layers, selective_scan
from eccomamba_app.network.fused import fold
from eccomamba_app.network.winograd import WinogradConv

SHAPES = [(1, 1, 1, 16, 16), (3, 7, 9, 16, 32), (2, 40, 22, 48, 16), (2, 8, 8, 5, 16)]


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4 * max(theirs.abs().max().item(), 1))


@pytest.mark.parametrize("shape", SHAPES[1:])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_training_block_learns_as_pytorchs_own_layers_do(shape, frozen, threads, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    ours = layers.ConvBlock(*shape[3:])
    torch.nn.init.normal_(ours.norm.weight)
    torch.nn.init.normal_(ours.norm.bias)
    ours.norm.train(not frozen)
    theirs = copy.deepcopy(ours)
    x, dy = torch.randn(shape[:4], requires_grad=True), torch.randn(*shape[:3], shape[4])

    def run(block):
        y = block(x)
        return y, *torch.autograd.grad(y, (x, *block.parameters()), dy), *list(block.buffers())[:2]

    found = run(ours)
    assert "Norm" in found[0].grad_fn.name()
    with selective_scan.using("reference"):
        for pair in zip(found, run(theirs), strict=True):
            close(*pair)


@pytest.mark.parametrize("shape", SHAPES[:3])
@torch.no_grad()
def test_the_inference_form_gives_the_blocks_answer(shape):
    torch.manual_seed(0)
    block, x = layers.ConvBlock(*shape[3:]).eval(), torch.randn(shape[:4])
    block.norm.bias.normal_()
    close(WinogradConv(fold(block))(x), block(x))
