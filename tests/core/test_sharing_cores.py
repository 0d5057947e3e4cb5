from itertools import count

import pytest
import torch

from eccomamba_app import devices


@pytest.mark.parametrize(("left_to_us", "threads"), [(4.0, 4), (3.8, 4), (2.0, 2), (0.3, 1), (16.0, 4)])
def test_work_takes_the_cores_that_others_leave(monkeypatch, left_to_us, threads):
    clock, before = count(), torch.get_num_threads()
    monkeypatch.setattr(devices._Cores, "_sample", lambda _: (now := next(clock) - 99, now * left_to_us))
    monkeypatch.setattr(devices, "_cores", devices._Cores())
    torch.set_num_threads(4)
    try:
        with devices.sharing_cores():
            with devices.sharing_cores():
                assert torch.get_num_threads() == threads
            assert torch.get_num_threads() == threads
        assert torch.get_num_threads() == 4
    finally:
        torch.set_num_threads(before)
