import numpy as np

from eccomamba_app.labelling.ranking import CaseScore, rank, score


def case(first, second, features):
    return CaseScore(
        version="v1", uncertainty={"a": first, "b": second}, doubtful_slices=[4, 2], features=features
    )


def labelled(count):
    return [case(0, 0, [0, 0])] * count


def test_each_structure_gets_its_most_doubtful_case():
    pool = {f"a{n}": case(0.8, 0.01, [5, n]) for n in range(4)} | {"b": case(0.01, 0.2, [5, 1.5])}
    ranked = list(rank(pool, labelled(100)))
    assert sorted(each.id for each in ranked) == sorted(pool)
    assert ranked[1].id == "b"
    assert ranked[1].reason.startswith("b: uncertainty 20%") and "slices 4, 2" in ranked[1].reason


def test_every_case_of_a_long_queue_comes_once():
    rng = np.random.default_rng(0)
    pool = {f"c{n}": case(*rng.random(2), list(rng.random(2))) for n in range(250)}
    assert sorted(each.id for each in rank(pool, labelled(3))) == sorted(pool)


def test_a_twin_of_a_labelled_case_waits():
    pool = {"twin": case(0.5, 0.5, [0, 0]), "new": case(0.3, 0.3, [3, 3])}
    assert next(rank(pool, labelled(50))).id == "new"


def test_the_noise_fades_as_labels_arrive():
    pool = {"likely": case(0.3, 0.3, [3, 0]), "other": case(0.25, 0.25, [0, 3])}
    assert len({next(rank(pool, [], seed)).id for seed in range(20)}) == 2
    assert {next(rank(pool, labelled(400), seed)).id for seed in range(20)} == {"likely"}


def test_a_noisy_scan_is_more_doubtful(cardiac, sample_mr):
    noise = np.random.default_rng(0).normal(0, 0.25 * sample_mr.voxels.max(), sample_mr.grid.shape)
    scans = sample_mr, sample_mr.with_voxels(np.abs(sample_mr.voxels + noise))
    clean, noisy = (score(cardiac.segment(scan), scan) for scan in scans)
    assert sum(noisy.uncertainty.values()) > sum(clean.uncertainty.values())
    assert noisy.doubtful_slices and np.isfinite(noisy.features).all()
