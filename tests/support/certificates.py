"""TLS folders, laid out and updated as the kubelet does a Secret's volume."""

import datetime
import os
import shutil
import tempfile
from pathlib import Path

SERVICE = "photos.default.svc"
EXPIRED = {"not_before": datetime.datetime(2020, 1, 1), "not_after": datetime.datetime(2020, 1, 2)}


def issue(authority, *names, trusting=None, **validity):
    """The three files, for a certificate from a `trustme.CA`."""
    certificate = authority.issue_cert(*names or [SERVICE], **validity)
    return {
        "tls.crt": b"".join(pem.bytes() for pem in certificate.cert_chain_pems),
        "tls.key": certificate.private_key_pem.bytes(),
        "ca.crt": b"".join(each.cert_pem.bytes() for each in trusting or [authority]),
    }


def mount(folder, files):
    """Each file is a link through `..data`, which one rename points at the new set."""
    folder.mkdir(exist_ok=True)
    data = folder / "..data"
    old = data.resolve() if data.exists() else None
    version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    for name, content in files.items():
        (version / name).write_bytes(content)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..data_tmp").symlink_to(version.name)
    os.replace(folder / "..data_tmp", data)
    if old:
        shutil.rmtree(old)
    return folder
