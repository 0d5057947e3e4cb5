"""What each block and extension does."""

import pytest
import torch

from eccomamba_app.network import boundary_loss
from eccomamba_app.network.boundary import BoundaryGate
from eccomamba_app.network.hae import DynamicHAE, LightHAE
from eccomamba_app.network.sco import SCO
from eccomamba_app.network.shape_prior import SIDE, SelfUpdate, ShapePrior
from eccomamba_app.network.shift import AXES, DIAGONALS, DeformableShift, Shift
from eccomamba_app.network.vss import VSSBlock
from eccomamba_app.registry.architecture import PRESETS
from tests.network.conftest import trained_looking


def reach(block, width, side=13):
    """The offsets of the input pixels on which the centre of the output depends."""
    x = torch.randn(4, side, side, width, requires_grad=True)
    block(x)[:, side // 2, side // 2].square().sum().backward()
    return {tuple(at) for at in (x.grad.abs().sum((0, 3)).nonzero() - side // 2).tolist()}


@pytest.mark.parametrize("size", [1, 3, 5, 15])
@pytest.mark.parametrize("line", AXES + DIAGONALS)
def test_a_shift_follows_its_definition(line, size):
    x = torch.randn(2, 4, 6, 2 * size)
    expected = torch.zeros_like(x)
    for channel in range(2 * size):
        move = channel // 2 - size // 2
        for row in range(4):
            for column in range(6):
                i, j = row - move * line[0], column - move * line[1]
                if 0 <= i < 4 and 0 <= j < 6:
                    expected[:, row, column, channel] = x[:, i, j, channel]
    assert torch.equal(Shift(line, size)(x), expected)


def test_a_shift_has_the_right_gradient_with_uneven_groups():
    x = torch.randn(1, 3, 4, 7, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(Shift((1, -1), 3, (1, 2)), x)


CROSS = {(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"shift_size": 1}, {(0, 0)}),
        ({}, CROSS),
        ({"shift_diagonals": True}, CROSS | {(1, 1), (1, -1), (-1, 1), (-1, -1)}),
        ({"shift_distances": (1, 4)}, CROSS | {(0, 4), (0, -4), (4, 0), (-4, 0)}),
    ],
)
def test_sco_sees_as_far_as_its_shifts(fields, expected):
    assert reach(SCO(32, 1, PRESETS["tiny"].changed(**fields)).eval(), 32) == expected


def test_a_deformable_shift_starts_as_a_plain_one_and_learns_an_offset():
    x = torch.randn(2, 5, 8, 7)
    plain, deformable = Shift((0, 1), 3)(x), DeformableShift(7, (0, 1), 3)
    torch.testing.assert_close(deformable(x), plain, atol=1e-5, rtol=0)

    deformable(x).square().sum().backward()
    assert deformable.offsets.weight.grad.abs().min() > 0
    with torch.no_grad():
        deformable.offsets.bias[0::2] = 0.5  # half a row down
    torch.testing.assert_close(deformable(x)[:, 1:], (plain[:, 1:] + plain[:, :-1]) / 2, atol=1e-5, rtol=0)


def test_vss_sees_the_whole_slice():
    assert len(reach(VSSBlock(16, 4, 1), 16, side=9)) == 81


def test_stochastic_depth_drops_whole_images_in_training_only():
    block, x = VSSBlock(16, 4, 1, drop_path=0.5), torch.randn(32, 2, 2, 16)
    dropped, kept = block(x) - x, block.eval()(x) - x
    survivors = dropped.flatten(1).any(1)
    assert 0 < survivors.sum() < 32
    torch.testing.assert_close(dropped[survivors], 2 * kept[survivors])


def test_light_hae_has_two_scales_and_nothing_global():
    square = {(row, column) for row in (-1, 0, 1) for column in (-1, 0, 1)}
    assert reach(LightHAE(16).eval(), 16) == square | {(3 * row, 3 * column) for row, column in square}


def test_dynamic_hae_weighs_its_branches_for_each_image():
    block, x = DynamicHAE(16), torch.randn(2, 6, 6, 16) + torch.randn(2, 1, 1, 16)
    shares = block.mixture(x).flatten(1)
    torch.testing.assert_close(shares.sum(1), torch.ones(2))
    assert (shares[0] - shares[1]).abs().max() > 0.01
    for index, branch in enumerate(block.branches):
        block.choose.bias.data = 100 * torch.eye(3)[index]
        torch.testing.assert_close(block(x), x + block.scale(block.project(branch(x))))


def test_the_boundary_gate_strengthens_the_skip_where_it_predicts_a_boundary():
    gate, x = BoundaryGate(8).eval(), torch.randn(1, 4, 4, 8)
    for logit, factor in ((-100.0, 1), (100.0, 1.1)):
        gate.head[1].bias.data.fill_(logit)
        torch.testing.assert_close(gate(x)[0], factor * x)


def test_the_boundary_loss_wants_the_cells_that_hold_an_edge():
    labels = torch.zeros(1, 16, 16, dtype=torch.int64)
    labels[:, :, 6:] = 2  # an edge inside the second column of cells
    labels[:, 12:] = 1  # an edge between two rows of cells
    right = torch.full((1, 1, 4, 4), -20.0)
    right[..., :3, 1] = right[..., 2:, :] = 20
    assert boundary_loss([right], labels) < 1e-4
    assert boundary_loss([right.mT], labels) > 1
    assert boundary_loss([right, right.mT], labels) == pytest.approx(boundary_loss([right.mT], labels) / 2)


def test_unknown_labels_teach_no_boundary():
    labels = torch.ones(1, 8, 8, dtype=torch.int64)
    labels[:, :, 4:] = -1
    logits = torch.zeros(1, 1, 2, 2, requires_grad=True)
    boundary_loss([logits], labels).backward()
    assert (logits.grad[..., 0] > 0).all() and (logits.grad[..., 1] == 0).all()
    assert boundary_loss([logits], torch.full_like(labels, -1)) == 0


def test_the_shape_prior_starts_silent_and_then_adds_a_pattern_in_space():
    module, prior = ShapePrior(8, 3, last=False), torch.randn(1, 3, SIDE, SIDE)
    flat = torch.ones(1, 10, 22, 8)
    assert torch.equal(module(flat, prior)[0], flat)

    skip, passed_on = trained_looking(module)(flat, prior)
    assert skip.std((1, 2)).min() > 0
    assert not torch.allclose(skip, module(flat, prior.flip(2))[0])
    assert passed_on.shape == prior.shape
    assert not torch.allclose(passed_on, module(2 * flat, prior)[1])


def test_the_self_update_lets_classes_inform_each_other():
    prior = torch.randn(1, 3, SIDE, SIDE, requires_grad=True)
    SelfUpdate()(prior)[0, 0].square().sum().backward()
    assert prior.grad[0, 1:].abs().amax((1, 2)).min() > 0.01
