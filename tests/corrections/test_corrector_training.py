import numpy as np
import pytest
import torch

from eccomamba_app.corrections.network import WEIGHTS_FILE, Corrector, read_corrector, save_corrector
from eccomamba_app.corrections.patch import to_costs
from eccomamba_app.datasets import load_case, open_dataset
from eccomamba_app.errors import ModelError
from eccomamba_app.inference.segmenter import Segmenter, load_network
from eccomamba_app.training.corrector import fit
from eccomamba_app.training.corrector_errors import Example, find_errors, make_examples
from eccomamba_app.training.corrector_hints import Tutor, View


def bitten_cylinder(step_mm=5.0):
    rows, columns = np.mgrid[:80, :90]
    truth = np.repeat([np.hypot(rows - 40, columns - 45) < 20], 6, axis=0).astype(np.uint8)
    mask = truth * (columns < 52).astype(np.uint8)
    errors = np.concatenate([np.insert(find_errors(mask[k], truth[k]), 0, k, axis=1) for k in range(6)])
    costs = to_costs(np.stack([0.9 - 0.8 * mask, 0.1 + 0.8 * mask], axis=1))
    return Example((truth * 100).astype(np.int8), truth, mask, costs, errors, np.array([step_mm, 1.5]))


def test_errors_are_found_with_their_centres():
    truth, mask = np.zeros((2, 20, 20), np.uint8)
    truth[2:7, 3:8] = 1
    mask[10:13, 10:13] = 2
    assert find_errors(mask, truth).tolist() == [[4, 5, 25, 3], [11, 11, 9, 2]]
    assert not len(find_errors(truth, truth))


@pytest.mark.parametrize("turn", range(8))
def test_a_click_turns_with_its_patch(turn):
    stack = np.arange(80 * 90).reshape(1, 80, 90)
    view = View(bitten_cylinder(), 7, 11, turn, np.zeros(256))
    assert view.cut(stack, 0)[view.place(20, 50)] == stack[0, 20, 50]


@pytest.mark.parametrize(("step_mm", "carried"), [(5, True), (30, False)])
def test_only_near_slices_teach_their_neighbours(step_mm, carried):
    tutor = Tutor([(1, [bitten_cylinder(step_mm)])], np.random.default_rng(0))
    lessons = tutor.lessons(40)
    for lesson in lessons:
        tutor.follow_up(lesson, np.eye(3)[lesson.target].transpose(2, 0, 1))
    assert any(lesson.patch.trail for lesson in lessons + tutor.lessons(40)) == carried


def test_an_interrupted_run_ends_with_the_same_weights(tmp_path):
    reported = []

    def groups(step):
        return [(1, [bitten_cylinder()])]

    def interrupt(stage, done, total):
        if done == 3:
            raise KeyboardInterrupt

    whole = fit(groups, 4, tmp_path / "whole", lambda *_: None, round_steps=2)
    with pytest.raises(KeyboardInterrupt):
        fit(groups, 4, tmp_path / "broken", interrupt, round_steps=2)
    resumed = fit(groups, 4, tmp_path / "broken", lambda _, done, __: reported.append(done), round_steps=2)
    assert reported == [3, 4]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_harder_variants_keep_image_truth_and_scores_aligned(data, tmp_path):
    segmenter = Segmenter.load("cardiac", device="cpu")
    case = load_case(open_dataset(data / "acdc").split("train")[0], segmenter.card)
    own, made_up = make_examples(segmenter, load_network("cardiac"), case, 0.5, np.random.default_rng(0))
    own.save(tmp_path / "own.npz")
    own = Example.read(tmp_path / "own.npz")
    heart = own.truth > 0
    assert 0.6 < (own.mask == own.truth)[heart].mean() < 1
    assert (own.costs.argmin(axis=1) == own.mask)[heart].mean() > 0.9
    assert own.image[own.truth == 3].mean() > own.image[own.truth == 2].mean() + 30  # bright blood
    assert not np.array_equal(made_up.mask, own.mask)


def test_damaged_weights_are_refused(tmp_path):
    network = Corrector()
    save_corrector(network, tmp_path, "untrained", "none")
    torch.testing.assert_close(read_corrector(tmp_path).state_dict(), network.state_dict())
    weights = tmp_path / WEIGHTS_FILE
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    with pytest.raises(ModelError, match="checksum"):
        read_corrector(tmp_path)
    with pytest.raises(ModelError, match="Cannot read"):
        read_corrector(tmp_path / "nothing")
