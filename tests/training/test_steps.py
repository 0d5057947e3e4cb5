import copy
from contextlib import closing
from itertools import islice

import pytest
import torch

from eccomamba_app import Segmenter, training
from eccomamba_app.datasets import load_case, open_dataset
from eccomamba_app.network import EccoMamba
from eccomamba_app.registry import Registry
from eccomamba_app.registry.architecture import PRESETS
from eccomamba_app.training import loop, step
from eccomamba_app.training.cards import new_card
from eccomamba_app.training.feed import Feed
from eccomamba_app.training.optimizer import Muon, optimizers, set_learning_rate
from eccomamba_app.training.store import VolumeStore

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CPU = torch.device("cpu")


@pytest.fixture
def store(shapes):
    dataset = open_dataset(shapes)
    card = new_card("shapes", dataset, PRESETS["tiny"])
    with closing(VolumeStore(card)) as store:
        for case in dataset.cases:
            store.add_case(load_case(case, card))
        yield store


def test_workers_make_different_batches_and_see_new_labels(store):
    with closing(Feed([(store, 1)], 4, 48, seed=0).batches(CPU, workers=2)) as batches:
        first = list(islice(batches, 4))
        assert len({batch.images.sum().item() for batch in first}) == 4
        assert all(batch.labels.max() == 2 for batch in first)
        for stored in store.volumes:
            labels = store.read(stored)[1]
            labels[labels > 1] = 1
        assert all(batch.labels.max() == 1 for batch in islice(batches, 6, 10))


def test_muon_moves_weights_of_one_shape_as_it_would_each_alone():
    torch.manual_seed(0)
    together = [torch.randn(24, 16, 3, 3).requires_grad_() for _ in range(3)]
    alone = copy.deepcopy(together)
    for scale, first, second in zip((1e-3, 1, 1e3), together, alone, strict=True):
        first.grad = second.grad = scale * torch.randn_like(first)
    before = together[0].detach().clone()
    Muon(together, 0.1, 0).step()
    for weight in alone:
        Muon([weight], 0.1, 0).step()
    torch.testing.assert_close(together, alone, atol=2e-3, rtol=0)
    assert (together[0] - before).std().item() == pytest.approx(0.02, rel=0.3)


@needs_cuda
@pytest.mark.parametrize(
    "fields", [{}, {"shape_prior": True, "boundary_aware": True, "shift_deformable": True}]
)
def test_a_recorded_step_on_cuda_learns_as_a_plain_one(store, monkeypatch, fields):
    device = torch.device("cuda")
    start = EccoMamba(store.card.network.changed(**fields)).to(device)
    batches = list(islice(Feed([(store, 1)], 8, 48, seed=0).batches(device, workers=0), 20))

    def losses():
        network = copy.deepcopy(start)
        solvers = optimizers(network, "muon", 1, 0.05)
        learn, found = step.make_step(network, solvers, 0.5, None, device), []
        for number, batch in enumerate(batches):
            set_learning_rate(solvers, 0.001 * number)
            found.append(learn(batch)[0].item())
        return found

    recorded = losses()
    monkeypatch.setattr(step, "PLAIN_STEPS", len(batches))
    assert recorded == pytest.approx(losses(), rel=0.05)
    assert recorded[-1] < 0.8 * recorded[0]


@needs_cuda
def test_a_run_moves_between_cpu_and_cuda(store, tmp_path):
    network, checkpoint = EccoMamba(store.card.network), tmp_path / "run.pt"
    for steps, device in ((3, "cpu"), (9, "cuda"), (12, "cpu")):
        seen, recipe = [], training.Recipe(steps=steps, crop=48)
        loop.fit(
            network, [(store, 1)], recipe, torch.device(device), checkpoint=checkpoint, progress=seen.append
        )
        assert seen[0].step > 1 or steps == 3
        assert seen[-1].step == steps


@needs_cuda
def test_fine_tuning_on_cuda_keeps_what_the_model_knew(data, sample_ct):
    cases = open_dataset(data / "synapse").split("train")[:4]
    base = Registry().serving("abdomen")
    outcome = training.train(base.card, cases, training.Recipe(steps=200), base=base, device="cuda")
    before, after = (
        Segmenter.load("abdomen", "cuda", version).segment(sample_ct).labels.voxels
        for version in (base.version, outcome.version)
    )
    assert 0.85 < (before == after)[before > 0].mean() < 1
