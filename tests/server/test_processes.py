"""The server as users start it."""

import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

import psutil
import pytest
import requests
from monailabel.client import MONAILabelClient

from eccomamba_app.errors import EccoMambaError, InputError
from eccomamba_app.server import launch, users
from tests.server import scans
from tests.server.harness import Server, Slicer, wait_for
from tests.server.helpers import files_under, refusal

APP = Path(__file__).parents[2] / "apps" / "eccomamba"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_a_first_start_serves_the_samples_and_a_full_disk_or_a_kill_loses_nothing(home, tmp_path):
    (tmp_path / "temp").mkdir()
    with Server(None, home, env={"TMPDIR": str(tmp_path / "temp")}) as server:
        assert server.url.startswith("http://127.0.0.1:")
        slicer = Slicer(server.url)
        assert slicer.next_sample("uncertainty", model="abdomen")["id"] == "example_ct"
        assert slicer.segments["liver"].sum() * 27 / 1000 > 500  # ml
        acknowledged = [slicer.submit()["version"]]
        first = slicer.stored()

        process = psutil.Process(server.process.pid)
        process.rlimit(psutil.RLIMIT_FSIZE, (4000, psutil.RLIM_INFINITY))
        slicer.segments["liver"][:, :, ::2] = False
        assert "disk" in refusal(slicer.submit)
        other = Slicer(server.url).load(scans.heart(tmp_path / "new.nii.gz"), "Doe Jane")
        assert "disk" in refusal(other.upload)
        assert slicer.client.info()["datastore"] == {"total": 2, "completed": 1}
        process.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
        assert (slicer.stored() == first).all()

        def keep_submitting():
            with suppress(OSError, HTTPException):
                while True:
                    acknowledged.append(slicer.submit()["version"])

        thread = threading.Thread(target=keep_submitting)
        thread.start()
        wait_for(lambda: len(acknowledged) >= 3)
        other.run("cardiac")
        slicer.train("abdomen", 5.0)
        children = process.children()
        process.kill()
        thread.join()
        assert children
        wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in children))
        assert "Doe" not in server.log()

    with Server(None, home) as server:
        slicer.url, slicer.client = server.url, MONAILabelClient(server.url)
        assert [each["version"] for each in slicer.history()][: len(acknowledged)] == acknowledged
        assert (slicer.stored(version=1) == first).all()
        assert ((slicer.stored(version=acknowledged[-1]) == 5) == slicer.segments["liver"]).all()
        assert "broke off" in slicer.client.train_status()["message"]
    assert not files_under(tmp_path / "temp")
    assert not list((home / "sample-studies" / ".eccomamba" / "scratch").glob("process-*"))


def test_tls_and_a_personal_address(home, studies, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    making = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*making.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    path = users.add("ana")
    with Server(
        studies, home, "--tls", certificate, "--tls-key", key, "--require-login", "--model", "cardiac"
    ) as server:
        assert requests.get(f"{server.url}/info/", verify=certificate).status_code == 401
        assert list(MONAILabelClient(server.url + path).info()["trainers"]) == ["cardiac"]
        assert server.url.startswith("https://")
        assert path not in server.log()


def test_the_guards_hold_under_monai_labels_own_launcher(home, studies, tmp_path):
    scans.heart(studies / "Doe_Jane.nii.gz")
    server = Server(studies, home)
    server.command = [
        sys.executable,
        "-m",
        "monailabel.main",
        "start_server",
        "--studies",
        studies,
        "--access_log",
    ]
    server.command += ["--app", shutil.copytree(APP, tmp_path / "app"), "--host", "127.0.0.1"]
    server.command += ["--port", str(free_port()), "--uvicorn_app", "eccomamba_app.server.stock:app"]
    with server:
        slicer = Slicer(server.url)
        slicer.next_sample("random")
        assert slicer.submit()["version"] == 1
        assert (
            requests.get(f"{server.url}/info/", headers={"Origin": "http://pages.example"}).status_code == 403
        )
        assert requests.get(f"{server.url}/logs/").status_code == 404
        assert "no scan called" in refusal(
            slicer.client.infer, "cardiac", str(studies / "Doe_Jane.nii.gz"), {}
        )
        assert "Doe_Jane" not in server.log()


def test_monai_labels_launcher_cannot_open_the_app_to_a_network_without_users(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "monailabel.app", object())
    monkeypatch.setattr(sys, "argv", ["main.py", "start_server", "--app", "x"])
    with pytest.raises(InputError, match="needs users"):
        server.app.on_init_complete()


def test_what_cannot_work_is_refused_before_the_server_loads(studies, tmp_path, monkeypatch):
    def refused(studies=str(studies), host="127.0.0.1", port=0, **options):
        with pytest.raises(EccoMambaError) as raised:
            launch.serve(studies, options.pop("models", []), host, port, ready=pytest.fail, **options)
        return str(raised.value)

    assert "users add" in refused(host="0.0.0.0")
    assert "no folder" in refused(str(tmp_path / "typo"))
    assert "PEM" in refused(certificate=tmp_path / "missing.pem")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in refused(port=taken.getsockname()[1])
    monkeypatch.setattr(sys, "version_info", (3, 13, 0))
    assert "Python 3.11 or 3.12" in refused()
