"""Masks as bytes on the wire."""

import json
import secrets

from isal import igzip

from eccomamba_app import io
from eccomamba_app.image import masks
from eccomamba_app.image.volume import Volume
from eccomamba_app.server.inference import Reply
from eccomamba_app.studies import Datastore


def encode(reply: Reply, suffix: str, store: Datastore) -> bytes:
    if suffix == ".nrrd":
        return _nrrd(reply.mask)
    with store.scratch.volume(suffix, lambda path: io.write_labels(reply.mask, path, reply.labels)) as file:
        return file.read_bytes()


def multipart(reply: Reply, suffix: str, file: bytes) -> tuple[bytes, str]:
    """The body and its content type. The client saves the file under the name given here."""
    boundary, name = secrets.token_hex(16), f"mask-{secrets.token_hex(8)}{suffix}"
    head = (
        f'--{boundary}\r\nContent-Disposition: form-data; name="params"\r\n'
        f"Content-Type: application/json\r\n\r\n{json.dumps(reply.params)}\r\n"
        f'--{boundary}\r\nContent-Disposition: form-data; name="image"; filename="{name}"\r\n'
        "Content-Type: application/octet-stream\r\n\r\n"
    )
    return (
        head.encode() + file + f"\r\n--{boundary}--\r\n".encode(),
        f"multipart/form-data; boundary={boundary}",
    )


def _nrrd(mask: Volume) -> bytes:
    """What Slicer asks for on every click. It skips the disk and ITK's slower zlib."""
    *axes, origin = (
        "({!r},{!r},{!r})".format(*column) for column in (mask.grid.affine[:3].T * (-1, -1, 1)).tolist()
    )
    header = (
        "NRRD0004\ntype: uint8\ndimension: 3\nspace: left-posterior-superior\n"
        f"sizes: {' '.join(map(str, mask.grid.shape))}\nspace directions: {' '.join(axes)}\n"
        f"kinds: domain domain domain\nencoding: gzip\nspace origin: {origin}\n\n"
    )
    return header.encode() + igzip.compress(masks.to_bytes(mask.voxels), 1)
