from concurrent.futures import ThreadPoolExecutor

import pytest

from eccomamba_app.errors import ModelError
from eccomamba_app.registry import Registry
from eccomamba_app.registry.card import Card


@pytest.fixture
def card():
    return Registry().serving("cardiac").card


def test_a_candidate_is_served_only_after_promotion_and_until_rollback(card):
    registry = Registry()
    shipped = registry.serving("cardiac").version
    for weights in (b"one", b"two"):
        registry.add(card, weights, "A candidate.")
    assert registry.serving("cardiac").version == shipped
    registry.promote("cardiac", "v2")
    registry.promote("cardiac", "v1")
    assert Registry().serving("cardiac").read_weights() == b"one"
    assert [registry.rollback("cardiac").version for _ in range(2)] == ["v2", shipped]
    with pytest.raises(ModelError, match="No other version"):
        registry.rollback("cardiac")


def test_a_comparison_with_an_outdated_rival_promotes_nothing(card):
    registry = Registry()
    rival = registry.serving("cardiac").version
    registry.promote("cardiac", registry.add(card, b"one", "").version)
    with pytest.raises(ModelError, match="promoted since"):
        registry.promote("cardiac", registry.add(card, b"two", "").version, instead_of=rival)
    assert registry.serving("cardiac").version == "v1"


def test_damaged_weights_are_never_served(card):
    stored = Registry().add(card, b"whole", "")
    (stored.folder / "weights.safetensors").write_bytes(b"who")
    with pytest.raises(ModelError, match="checksum"):
        Registry().promote("cardiac", "v1")


def test_concurrent_runs_get_their_own_versions(card):
    with ThreadPoolExecutor(6) as pool:
        stored = list(pool.map(lambda n: Registry().add(card, bytes([n]), ""), range(6)))
    assert [each.read_weights() for each in stored] == [bytes([n]) for n in range(6)]


def test_versions_of_a_model_cannot_rename_its_ids(card):
    first, second, third = card.labels
    swapped = (
        first.model_copy(update={"name": third.name}),
        second,
        third.model_copy(update={"name": first.name}),
    )
    with pytest.raises(ModelError, match="other structures"):
        Registry().add(card.model_copy(update={"labels": swapped}), b"", "")


@pytest.mark.parametrize("name", ["../cardiac", "Cardiac", "", "cardiac\n"])
def test_names_are_never_paths(name):
    with pytest.raises(ModelError, match="cannot name a model"):
        Registry().serving(name)


@pytest.mark.parametrize("name", ["Left Kidney", "kidney_left", "LeftKidney", "LEFT-KIDNEY", " left  kidney"])
def test_labels_match_by_their_words(name):
    card = Registry().serving("abdomen").card
    assert card.find_label(name).name == "left kidney"
    assert card.find_label("kidney") is None


def test_a_card_with_a_gap_in_its_ids_is_refused(card, tmp_path):
    (tmp_path / "card.json").write_text(card.model_dump_json().replace('"id":2', '"id":7'))
    with pytest.raises(ModelError, match="must run 1, 2, 3"):
        Card.read(tmp_path / "card.json")


def test_a_version_is_as_readable_as_the_folder_around_it(card):
    stored = Registry().add(card, b"one", "")
    assert stored.folder.stat().st_mode == stored.folder.parent.stat().st_mode
