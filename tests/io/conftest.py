import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from eccomamba_app.registry.card import Card
from eccomamba_app.storage import shipped
from tests.io.orthanc import orthanc  # noqa: F401


@pytest.fixture(scope="session")
def organs():
    return Card.read(shipped("models") / "abdomen" / "card.json")


@pytest.fixture(scope="session")
def chambers():
    return Card.read(shipped("models") / "cardiac" / "card.json")


@pytest.fixture(scope="session")
def tool():
    """Run another project's program, and return what it printed."""

    def run(name, *arguments, check=True):
        program = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
        if not program:
            pytest.skip(f"{name} is not installed")
        done = subprocess.run([program, *arguments], capture_output=True, text=True, errors="replace")
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run
