"""The stock MONAI Label extension, unmodified, in a process of its own. `user.py` has what it can do."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

PYTHON = os.environ.get("ECCOMAMBA_TEST_SLICER_PYTHON")
EXTENSION = os.environ.get("ECCOMAMBA_TEST_EXTENSION", f"{sys.prefix}/monailabel/plugins/slicer/MONAILabel")


class ErrorDialog(Exception):
    pass


class Slicer:
    def __init__(self):
        self._console = tempfile.TemporaryFile()  # noqa: SIM115
        command = [PYTHON, "-B", Path(__file__).with_name("user.py"), EXTENSION]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._console
        )

    def __getattr__(self, method):
        def call(*arguments, **options):
            pickle.dump((method, arguments, options), self._process.stdin)
            self._process.stdin.flush()
            assert self._process.stdout.peek(), os.pread(self._console.fileno(), 1 << 24, 0).decode()[-3000:]
            result, crash, dialogs = pickle.load(self._process.stdout)
            if errors := [f"{text}\n{details}" for kind, text, details in dialogs if kind != "info"]:
                raise ErrorDialog("\n".join(errors))
            assert not crash, crash
            return result

        return call

    def quit(self):
        self._process.communicate()
        self._console.close()
