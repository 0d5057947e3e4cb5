"""Segment each sample on a running server. It needs only what `make serve` installs."""

import sys
import tempfile
from pathlib import Path

from monailabel.client import MONAILabelClient

from eccomamba_app import io
from eccomamba_app.image.masks import values_in

with tempfile.TemporaryDirectory() as folder:
    client = MONAILabelClient(sys.argv[1], folder)
    for case, structure in (("example_ct", "liver"), ("synthetic_cardiac_mr", "myocardium")):
        file, facts = client.infer("Auto", case, {})
        assert facts["label_names"][structure] in values_in(io.read_labels(Path(file)).voxels), case
        print(f"Segmented {case} with {facts['model']}.")
