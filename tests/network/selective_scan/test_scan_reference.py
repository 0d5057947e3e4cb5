"""The reference against the definition, written out number by number."""

import math
from itertools import product

import pytest
import torch

from eccomamba_app.network import selective_scan
from eccomamba_app.network.selective_scan import check, reference


def test_the_reference_follows_the_definition():
    height, width, d, n = 2, 3, 2, 3
    x = check.example(1, height, width, d, n, rank=2)
    rows = list(product(range(height), range(width)))
    columns = [(row, column) for column in range(width) for row in range(height)]
    expected = torch.zeros(height, width, d)
    for (k, path), c in product(enumerate([rows, columns, rows[::-1], columns[::-1]]), range(d)):
        h = [0.0] * n
        for pixel in path:
            u, B, C = x.u[0][pixel][c], x.B[0][pixel][k], x.C[0][pixel][k]
            step = math.log1p(math.exp(x.delta[0][pixel][k] @ x.delta_weight[k, c] + x.delta_bias[k, c]))
            h = [math.exp(step * x.A[k, c, j]) * h[j] + step * B[j] * u for j in range(n)]
            expected[pixel][c] += sum(C[j] * h[j] for j in range(n)) + x.D[k, c] * u
    torch.testing.assert_close(reference.scan(x)[0], expected)


@pytest.mark.parametrize("name", ["delta", "A", "B", "C", "D", "delta_bias", "delta_weight"])
def test_a_misshapen_argument_is_named(name):
    x = check.example(2, 3, 3, 16, 4, rank=2)
    with pytest.raises(ValueError, match=f"^{name} must be"):
        selective_scan.selective_scan(*x._replace(**{name: getattr(x, name)[1:]}))


def test_empty_integer_and_misplaced_arguments_are_refused():
    x = check.example(1, 3, 3, 16, 4)
    for wrong, cause in (
        (check.example(0, 3, 3, 16, 4), "not empty"),
        (x._replace(u=x.u.long()), "floating-point"),
        (x._replace(u=x.u[0]), r"must be \(b, H, W, d\)"),
        (x._replace(D=x.D.to("meta")), "on meta"),
    ):
        with pytest.raises(ValueError, match=cause):
            selective_scan.selective_scan(*wrong)
