"""The manual's examples run, in a folder that holds what they name."""

import re
import shlex
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import typer

from eccomamba_app import io
from eccomamba_app.cli import app
from eccomamba_app.image.masks import NamedMask
from eccomamba_app.labelling.service import Service
from tests.core.test_commands import run

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These need a PACS or a cluster, or never return. Their own tests run them.
ELSEWHERE = re.compile(r"^serve|dicom-web|--ray")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "")
    return re.findall(r"^ *(?:\.venv/bin/)?eccomamba (.*)", lines, re.MULTILINE)


@pytest.fixture
def folder(tmp_path, monkeypatch, data, cardiac, sample_mr):
    shutil.copytree(ROOT / "sample-data", tmp_path / "sample-data")
    (tmp_path / "acdc").symlink_to(data / "acdc")
    io.write_volume(sample_mr, tmp_path / "my-scans" / "case1.nii.gz")
    with closing(Service(str(tmp_path / "my-scans"))) as service:
        mask = NamedMask(cardiac.segment(sample_mr).labels.voxels, cardiac.card.names)
        service.submissions.submit("user", service.studies.open("case1"), mask)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
@pytest.mark.usefixtures("folder")
def test_commands(page):
    for line in commands(page):
        name, *arguments = shlex.split(line, comments=True)
        if ELSEWHERE.search(line):
            options = {
                text for each in typer.main.get_command(app).commands[name].params for text in each.opts
            }
            assert {word for word in arguments if word.startswith("-")} <= options, line
        else:
            assert run(name, *arguments).exit_code == 0, line


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
@pytest.mark.usefixtures("folder")
def test_python(page):
    exec("".join(blocks(page, "python")), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings]
