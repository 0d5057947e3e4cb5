import pytest
from monailabel.client.client import MONAILabelClientException

from eccomamba_app.registry import Registry
from tests.slicer.rig import ErrorDialog


def refusal(action, *arguments, **options):
    """The text of the server's refusal, or of Slicer's error dialog."""
    with pytest.raises((MONAILabelClientException, ErrorDialog)) as raised:
        action(*arguments, **options)
    return getattr(raised.value, "msg", str(raised.value))


def same_segments(first, second):
    return first.keys() == second.keys() and all((first[name] == second[name]).all() for name in first)


def add_version(name, verdict="Copied for a test."):
    served = Registry().serving(name)
    return Registry().add(served.card, served.read_weights(), verdict).version


def files_under(folder):
    return {path for path in folder.rglob("*") if path.is_file()}
