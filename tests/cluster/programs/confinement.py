"""Prints what this container may do, and the ports on which its pod listens beyond loopback."""

import json
import os
from pathlib import Path

LISTENING = "0A"

rows = [
    line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]
]
addresses = [row[1].split(":") for row in rows if row[3] == LISTENING]
facts = {
    "user": os.getuid(),
    "read_only_root": bool(os.statvfs("/").f_flag & os.ST_RDONLY),
    "token": Path("/var/run/secrets/kubernetes.io/serviceaccount").exists(),
    "ports": [int(port, 16) for host, port in addresses if not host.endswith("0100007F")],
}
print(json.dumps(facts))
