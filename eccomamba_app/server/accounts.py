"""Which account is at the other end of a connection on loopback. Only Linux tells."""

import ipaddress
import os
import struct
import sys
from pathlib import Path

from starlette.types import Scope


def is_own_account(scope: Scope) -> bool:
    if sys.platform != "linux":
        return True
    # The caller's socket has our two ends the other way round.
    ends = [(ipaddress.ip_address(host), port) for host, port in (scope["client"], scope["server"])]
    ends = [(getattr(address, "ipv4_mapped", None) or address, port) for address, port in ends]
    for table, prefix in (("tcp", b""), ("tcp6", bytes(10) + b"\xff\xff"), ("tcp6", b"")):
        wanted = " ".join(f"{_as_listed(prefix + address.packed)}:{port:04X}" for address, port in ends)
        path = Path("/proc/net", table)
        for line in path.read_text().splitlines() if path.exists() else ():
            if f": {wanted} " in line:
                uid, _, inode = line.split()[7:10]
                return int(uid) == os.geteuid() and inode != "0"  # a socket that was closed has no owner
    return False


def _as_listed(address: bytes) -> str:
    return "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", address))
