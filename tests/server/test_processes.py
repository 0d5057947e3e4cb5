"""The server as users start it."""

import re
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
from tests.server.harness import Script, Server, wait_for
from tests.server.helpers import files_under, refusal, same_segments

APP = Path(__file__).parents[2] / "apps" / "eccomamba"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_a_first_start_serves_the_samples_and_a_full_disk_or_a_kill_loses_nothing(home, tmp_path):
    (tmp_path / "temp").mkdir()
    with Server(None, home, env={"TMPDIR": str(tmp_path / "temp")}) as server:
        assert server.url.startswith("http://127.0.0.1:")
        script = Script(server.url)
        assert script.next_sample("uncertainty", model="abdomen")["id"] == "example_ct"
        masks = script.infer("Auto", "example_ct")
        assert masks["liver"].sum() * 27 / 1000 > 500  # ml
        acknowledged = [script.submit("example_ct", masks)["version"]]
        first = script.stored("example_ct")

        process = psutil.Process(server.process.pid)
        process.rlimit(psutil.RLIMIT_FSIZE, (4000, psutil.RLIM_INFINITY))
        masks["liver"][:, :, ::2] = False
        file, new = script.label_file("example_ct", masks), scans.heart(tmp_path / "new.nii.gz")
        assert "disk" in refusal(script.submit, "example_ct", masks, file)
        assert "disk" in refusal(script.upload, new, "Doe Jane")
        assert script.counts() == {"total": 2, "completed": 1}
        process.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
        assert same_segments(script.stored("example_ct"), first)

        def keep_submitting():
            with suppress(OSError, HTTPException):
                while True:
                    acknowledged.append(script.submit("example_ct", masks, file)["version"])

        thread = threading.Thread(target=keep_submitting)
        thread.start()
        wait_for(lambda: len(acknowledged) >= 3)
        script.client.create_session(str(new))
        script.train("abdomen", 5.0)
        children = process.children()
        process.kill()
        thread.join()
        assert children
        wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in children))
        assert "Doe" not in server.log()

    with Server(None, home) as server:
        history = script.connect(server.url).history("example_ct")
        assert [each["version"] for each in history][: len(acknowledged)] == acknowledged
        assert same_segments(script.stored("example_ct", version=1), first)
        assert (script.stored("example_ct", version=acknowledged[-1])["liver"] == masks["liver"]).all()
        assert "broke off" in script.client.train_status()["message"]
    assert not files_under(tmp_path / "temp")
    assert not list((home / "sample-studies" / ".eccomamba" / "scratch").glob("process-*"))


def test_tls_with_a_certificate_that_slicer_must_be_told_to_trust(home, studies, tmp_path, open_slicer):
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
        assert path not in server.log() and "trusts this certificate" in server.log()

        scans.heart(studies / "near.nii.gz")
        slicer = open_slicer(server.url + path)
        assert slicer.next_sample()["path"] and slicer.submit()["sender"] == "ana"
        scans.heart(
            studies / "far.nii.gz", 1, left_handed=True
        )  # which is downloaded, as on another computer
        assert "CERTIFICATE_VERIFY_FAILED" in refusal(slicer.next_sample)
        assert "steps under TLS" in refusal(slicer.next_sample)
        [steps] = re.findall(
            r"```python slicerrc\n(.*?)```", (APP.parents[1] / "docs/deployment.md").read_text(), re.DOTALL
        )
        slicer.execute(steps.replace("~/eccomamba.pem", str(certificate)))
        assert slicer.next_sample()["id"] == "far" and slicer.filled()
        slicer.add_data(scans.heart(tmp_path / "own.nii.gz", 2), "own")
        slicer.run("cardiac")
        assert slicer.filled()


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
        script = Script(server.url)
        script.next_sample("random")
        assert script.submit("Doe_Jane", scans.heart_segments())["version"] == 1
        assert (
            requests.get(f"{server.url}/info/", headers={"Origin": "http://pages.example"}).status_code == 403
        )
        assert requests.get(f"{server.url}/logs/").status_code == 404
        assert "no scan called" in refusal(
            script.client.infer, "cardiac", str(studies / "Doe_Jane.nii.gz"), {}
        )
        assert "Doe_Jane" not in server.log()


def test_monai_labels_launcher_cannot_open_the_app_to_a_network_without_users(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "monailabel.app", object())
    monkeypatch.setattr(sys, "argv", ["main.py", "start_server", "--app", "x"])
    with pytest.raises(InputError, match="needs users"):
        server.app.on_init_complete()


def test_doctor_loads_what_the_server_needs():
    without = "import sys; sys.modules['jsonschema'] = None; from eccomamba_app.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", without, "doctor"], capture_output=True, text=True)
    assert result.returncode == 1 and "jsonschema" in result.stdout


def test_what_cannot_work_is_refused_before_the_server_loads(studies, tmp_path, monkeypatch):
    def refused(studies=str(studies), host="127.0.0.1", port=0, **options):
        with pytest.raises(EccoMambaError) as raised:
            launch.serve(studies, options.pop("models", []), host, port, ready=pytest.fail, **options)
        return str(raised.value)

    assert "users add" in refused(host="0.0.0.0")
    users.add("ana")
    assert "--plain-http" in refused(host="0.0.0.0")
    assert "no folder" in refused(str(tmp_path / "typo"))
    assert "PEM" in refused(certificate=tmp_path / "missing.pem")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in refused(port=taken.getsockname()[1])
    monkeypatch.setattr(sys, "version_info", (3, 13, 0))
    assert "Python 3.11 or 3.12" in refused()
