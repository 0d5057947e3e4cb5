"""Spread jobs over a Ray cluster. Workers read the inputs and return bytes; only the driver writes."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from eccomamba_app import process
from eccomamba_app.batch.jobs import Job
from eccomamba_app.batch.request import Request
from eccomamba_app.batch.worker import Product, Worker, start_record
from eccomamba_app.errors import InputError, ModelError
from eccomamba_app.registry import ModelVersion

try:
    import ray
except ModuleNotFoundError as error:
    raise InputError(
        "--ray needs Ray. Install EccoMamba with its `ray` extra: pip install '.[ray]'."
    ) from error

RETRIES = 3  # of a series whose worker died
WORKERS_PER_GPU = 2  # one reads or encodes while the other infers

_workers: dict[str, Worker] = {}  # in each of Ray's processes, for the run that it serves


@dataclass(frozen=True)
class _CarriedModel(ModelVersion):
    """Brings its weights along, since the nodes do not share the user's models."""

    weights: bytes = b""

    def read_weights(self) -> bytes:
        return self.weights


def products(jobs: Sequence[Job], request: Request, address: str) -> Iterator[Product]:
    if address == "local":
        raise InputError("--ray needs a running cluster's address, or auto. On one machine, leave it out.")
    carried = tuple(_CarriedModel(**vars(model), weights=model.read_weights()) for model in request.models)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot reach a Ray cluster at {address}: {error}") from error
    try:
        yield from _gather(jobs, replace(request, models=carried))
    finally:
        ray.shutdown()


def _gather(jobs: Sequence[Job], request: Request) -> Iterator[Product]:
    on_gpu = request.device != "cpu" and "GPU" in ray.cluster_resources()
    if on_gpu:
        request = replace(request, device="cuda")  # Ray shows each worker only its own
    gpus = 1 / WORKERS_PER_GPU if on_gpu else 0
    # max_calls=0 keeps a worker, and so its model, from one series to the next.
    task = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=RETRIES, max_calls=0)(_process)
    shared, unsubmitted = ray.put(request), iter(jobs)
    running: dict[ray.ObjectRef, Job] = {}
    while True:
        window = 2 * int(ray.cluster_resources().get("CPU", 1))  # the cluster may grow
        for job in islice(unsubmitted, max(window - len(running), 0)):
            running[task.remote([shared], job)] = job
        if not running:
            return
        [done], _ = ray.wait(list(running))
        job = running.pop(done)
        try:
            yield ray.get(done)
        except ModelError as error:
            raise ModelError(str(getattr(error, "cause", error))) from error
        except ray.exceptions.RayError as error:
            yield Product(start_record(job, "failed", f"Its Ray worker failed: {str(error)[-400:]}"))


def _process(request: list[ray.ObjectRef], job: Job) -> Product:
    """The request comes in a list, so that Ray does not fetch the weights again for each series."""
    run = request[0].hex()
    if run not in _workers:
        process.configure()
        _workers[run] = Worker(ray.get(request[0]))
    return _workers[run].process(job)
