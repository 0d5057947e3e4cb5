"""The check at first use, and what happens when a back end fails it."""

import sys
import textwrap

import pytest
import torch

from eccomamba_app.errors import InputError
from eccomamba_app.network import selective_scan
from eccomamba_app.network.selective_scan import backends, check, cpu, reference

# selective_scan_fn's contract, with what its extension insists on.
MAMBA = """
    import torch

    def selective_scan_fn(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False):
        assert u.dtype == delta.dtype == B.dtype == C.dtype and delta_softplus and z is None
        assert A.dtype == D.dtype == delta_bias.dtype == torch.float32
        assert B.shape == C.shape == (len(u), 4, A.shape[1], u.shape[2]) and delta.shape == u.shape
        B, C = (x.repeat_interleave(u.shape[1] // 4, 1) for x in (B, C))
        steps = torch.nn.functional.softplus(delta + delta_bias[:, None])
        h, outputs = 0, []
        for t in range(u.shape[2]):
            step = steps[..., t, None]
            h = (step * A).exp() * h + step * B[..., t] * u[..., t, None]
            outputs.append((h * C[..., t]).sum(-1) + D * u[..., t])
        return torch.stack(outputs, -1).to(u.dtype)
"""


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setattr(backends, "_records", {})


@pytest.fixture
def mamba(tmp_path, monkeypatch):
    """Put mamba-ssm first on the CPU. Call the result to install a stand-in with the given source."""

    def forget():
        for name in [name for name in sys.modules if name.startswith("mamba_ssm")]:
            del sys.modules[name]
        sys.modules.pop("eccomamba_app.network.selective_scan.mamba", None)

    def install(source):
        (tmp_path / "mamba_ssm" / "ops").mkdir(parents=True)
        (tmp_path / "mamba_ssm" / "__init__.py").touch()
        (tmp_path / "mamba_ssm" / "ops" / "selective_scan_interface.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path)

    monkeypatch.setitem(backends._KERNELS, "cpu", ("mamba-ssm", "numba"))
    installed = {name: module for name, module in sys.modules.items() if name.startswith("mamba_ssm")}
    forget()
    yield install
    forget()
    sys.modules.update(installed)


def operator(x):
    return selective_scan.selective_scan(*x)


def test_the_cpu_default():
    assert selective_scan.report("cpu") == [("numba", "in use"), ("chunked", "works"), ("reference", "works")]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_cuda_default():
    assert selective_scan.report("cuda")[0] == ("triton", "in use")


def test_mamba_ssm_gets_its_own_layout(mamba):
    mamba(MAMBA)
    assert selective_scan.report("cpu")[0] == ("mamba-ssm", "in use")
    check.compare(operator, check.example(2, 3, 4, 8, 4, 2, torch.bfloat16), gradients=True)
    assert selective_scan.kernel_name("cpu") == "mamba-ssm"


def test_mamba_ssm_absent(mamba, monkeypatch):
    class Absent:
        @staticmethod
        def find_spec(name, path, target=None):
            if name == "mamba_ssm":
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    monkeypatch.setattr(sys, "meta_path", [Absent, *sys.meta_path])
    assert selective_scan.report("cpu")[:2] == [("mamba-ssm", "not installed"), ("numba", "in use")]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import selective_scan_extension", "selective_scan_extension"),
        ("raise OSError('undefined symbol: _ZN3c10')", "undefined symbol"),
        ("def selective_scan_fn(u, *others, **options): return u", "differs from the reference"),
        ("def selective_scan_fn(u, *others, **options): return u * float('nan')", "by nan"),
    ],
)
def test_a_broken_back_end_is_passed_over_and_logged_once(mamba, caplog, source, cause):
    mamba(source)
    for gradients in (False, True):
        check.compare(operator, check.example(1, 3, 4, 16, 4), gradients)
    statuses = dict(selective_scan.report("cpu"))
    assert cause in statuses["mamba-ssm"]
    assert statuses["numba"] == "in use"
    assert caplog.text.count(cause) == 1


def test_wrong_gradients_are_caught_when_first_needed(monkeypatch):
    right = cpu.scan
    monkeypatch.setattr(cpu, "scan", lambda x: right(x._replace(A=2 * x.A - x.A.detach())))
    x = check.example(1, 3, 4, 16, 4)
    operator(x)
    assert selective_scan.kernel_name("cpu") == "numba"
    check.compare(operator, x, gradients=True)
    assert selective_scan.kernel_name("cpu") == "chunked"


def test_running_out_of_memory_does_not_rule_a_kernel_out(monkeypatch):
    def full(x):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(cpu, "scan", full)
        selective_scan.kernel_name("cpu")
    assert selective_scan.kernel_name("cpu") == "numba"


def test_the_check_leaves_the_callers_state_alone():
    x = check.example(1, 3, 4, 16, 4, 2, torch.bfloat16)
    seed = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        operator(x)
        assert selective_scan.report("cpu")[0] == ("numba", "in use")
        assert torch.is_inference_mode_enabled() and not torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), seed)


def test_rounded_matrix_products_are_not_blamed_on_the_kernel(monkeypatch):
    exact = torch.einsum

    def rounded(formula, *factors):
        return exact(formula, *(factor.bfloat16().to(factor.dtype) for factor in factors))

    monkeypatch.setattr(torch, "einsum", rounded)
    assert selective_scan.kernel_name("cpu") == "numba"
    assert selective_scan.report("cpu")[0] == ("numba", "in use")


def test_forcing_a_back_end():
    x = check.example(1, 3, 4, 16, 4)
    with selective_scan.using("reference"):
        assert selective_scan.kernel_name("cpu") == "reference"
        assert torch.equal(operator(x), reference.scan(x))
    assert selective_scan.kernel_name("cpu") == "numba"
    with pytest.raises(InputError, match="Choose from"), selective_scan.using("fastest"):
        pass
