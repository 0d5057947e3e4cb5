"""Weights trained on a CPU give the same labels on a GPU."""

import numpy as np
import pytest
import torch

import eccomamba_app
from eccomamba_app.storage import shipped


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_real_ct_on_cuda_gets_the_cpus_labels():
    image = shipped("sample-data") / "example_ct.nii.gz"
    on_cpu, on_cuda = (eccomamba_app.Segmenter.load("abdomen", device) for device in ("cpu", "cuda"))
    expected, found = on_cpu.segment(image).labels.voxels, on_cuda.segment(image).labels.voxels
    assert on_cuda.kernel == "triton"
    assert expected.any()
    assert np.mean(found == expected) >= 0.999
