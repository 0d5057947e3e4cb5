"""Threads, the cache of machine code, and other processors."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from eccomamba_app.network.selective_scan import check, cpu
from eccomamba_app.network.selective_scan.cpu import native

RUN = """
import sys
from eccomamba_app.network.selective_scan import check, cpu
check.compare(cpu.scan, check.example(1, 5, 7, 32, 4, rank=3), gradients={gradients})
print("compiled" if "numba" in sys.modules else "cached")
"""


def fresh_process(gradients=False, **settings):
    environment = os.environ | {key: str(value) for key, value in settings.items()}
    command = [sys.executable, "-c", RUN.format(gradients=gradients)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("batch", [1, 3])
def test_the_thread_count_does_not_change_the_result(threads, monkeypatch, batch, openmp):
    if not openmp:
        monkeypatch.setattr(native, "_openmp", lambda: None)
    x = check.example(batch, 5, 4, 80, 4, rank=3)
    threads(1)
    alone = cpu.scan(x)
    threads(2)
    assert torch.equal(cpu.scan(x), alone)
    check.compare(cpu.scan, x, gradients=True)


def test_concurrent_callers(threads):
    threads(2)
    inputs = [check.example(1, size, 16, 64, 4, rank=4) for size in range(8, 12)]
    expected = [cpu.scan(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(cpu.scan, inputs * 5), expected * 5))


def test_the_callers_denormals_survive():
    cpu.scan(check.example(1, 3, 3, 16, 4))
    assert (torch.tensor(1e-38) / 4).item() > 0


def test_code_is_compiled_once_into_the_home_and_again_when_damaged(home, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR")
    assert fresh_process() == "compiled"
    assert fresh_process() == "cached"
    (stored,) = (home / "cache" / "kernels").iterdir()
    whole = stored.read_bytes()
    stored.write_bytes(whole[: len(whole) // 2])
    monkeypatch.setattr(native, "_kernels", {})
    check.compare(cpu.scan, check.example(1, 3, 3, 16, 4), gradients=False)
    assert len(stored.read_bytes()) > len(whole) // 2


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr(native, "_kernels", {})
    check.compare(cpu.scan, check.example(1, 3, 3, 16, 4), gradients=False)
    assert "not writable" in caplog.text


def test_a_processor_without_vector_extensions():
    fresh_process(gradients=True, NUMBA_CPU_NAME="generic")
