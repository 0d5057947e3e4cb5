"""Run with TRITON_INTERPRET=1, which must be set before Triton is imported."""

import torch

from eccomamba_app.network.selective_scan import check, cuda

CASES = (
    # Several chunks, the last of them short; two blocks of channels and the states both masked.
    (1, 2, 5, 72, 3, 2, torch.float32),
    (2, 3, 1, 16, 16, None, torch.bfloat16),
    (1, 1, 2, 16, 4, 3, torch.float16),  # one chunk
)

if __name__ == "__main__":
    for case in CASES:
        check.compare(cuda.scan, check.example(*case), gradients=True)
    x = check.example(1, 2, 2, 16, 4)
    check.compare(cuda.scan, x._replace(delta_bias=100 * x.delta_bias), gradients=False)
