import numpy as np
import pytest

from eccomamba_app.inference.cleanup import clean
from eccomamba_app.inference.probabilities import Probabilities

AORTA, GALLBLADDER, LEFT_KIDNEY, RIGHT_KIDNEY, LIVER = 1, 2, 3, 4, 5


def cleaned(labels, card, step_mm=5):
    chances = np.eye(len(card.labels) + 1, dtype=np.float32)[labels]
    scores = Probabilities.of(chances, np.arange(len(labels)), (0, 0), step_mm, 2)
    clean(scores, card)
    assert np.array_equal(scores.chances.argmax(axis=3), scores.labels)
    return scores.labels


@pytest.fixture
def body():
    labels = np.zeros((60, 80, 120), np.uint8)
    labels[30:, 45:53, 58:66] = AORTA
    labels[42:58, 10:50, 10:50] = LIVER
    labels[32:42, 50:70, 22:42] = RIGHT_KIDNEY
    labels[32:42, 50:70, 80:100] = LEFT_KIDNEY
    return labels


def test_a_sound_answer_stays(body, abdomen):
    assert np.array_equal(cleaned(body, abdomen.card), body)


@pytest.mark.parametrize("step_mm", [5, 40])
def test_kidneys_are_named_by_their_side(body, abdomen, step_mm):
    wrong = body.copy()
    wrong[body == LEFT_KIDNEY] = RIGHT_KIDNEY
    wrong[32:36][body[32:36] == RIGHT_KIDNEY] = LEFT_KIDNEY
    assert np.array_equal(cleaned(wrong, abdomen.card, step_mm), body)


def test_organs_in_the_pelvis_go_even_when_the_real_one_is_missing(body, abdomen):
    wrong = body.copy()
    wrong[2:8, 20:40, 50:70] = GALLBLADDER
    wrong[2:8, 50:70, 10:30] = LIVER
    assert np.array_equal(cleaned(wrong, abdomen.card), body)


def test_a_speck_is_no_kidney(body, abdomen):
    body[body == LEFT_KIDNEY] = 0
    wrong = body.copy()
    wrong[40, 55:58, 85:88] = LEFT_KIDNEY
    assert np.array_equal(cleaned(wrong, abdomen.card), body)


def test_slices_far_apart_are_not_joined(body, abdomen):
    body[40, 10:20, 100:110] = LIVER
    assert np.array_equal(cleaned(body, abdomen.card, step_mm=40), body)


def test_a_larger_blob_does_not_replace_the_heart(cardiac):
    heart = np.zeros((8, 100, 100), np.uint8)
    heart[1:7, 10:30, 5:15], heart[1:7, 10:30, 15:35], heart[1:7, 14:26, 19:31] = 1, 2, 3
    wrong = heart.copy()
    wrong[1:7, 60:90, 60:90] = 3
    wrong[3:5, 33:45, 5:20] = 1  # the stomach
    assert np.array_equal(cleaned(wrong, cardiac.card, step_mm=10), heart)


def test_a_thick_heart_stays_but_a_pool_without_a_wall_goes(cardiac):
    labels = np.zeros((8, 60, 60), np.uint8)
    labels[1:7, 10:40, 10:40], labels[1:7, 22:28, 22:28] = 2, 3
    assert np.array_equal(cleaned(labels, cardiac.card, step_mm=10), labels)
    labels[1:7, 11:39, 10:40] = 3
    assert not cleaned(labels, cardiac.card, step_mm=10).any()
