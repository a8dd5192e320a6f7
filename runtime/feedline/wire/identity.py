"""A certificate, its key and the authorities to trust, and the folder in which they are renewed."""

import functools
import logging
import os
import ssl
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from feedline.errors import ConfigError

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 1 << 20
FILES = ("tls.crt", "tls.key", "ca.crt")
# What is spoken inside TLS, as ALPN names it.
FEEDLINE, HTTP2 = "feedline", "h2"

_MOST_READS = 4


class Pems(NamedTuple):
    chain: bytes
    key: bytes
    authorities: bytes

    def __repr__(self) -> str:
        return "Pems(...)"  # keeps the key out of tracebacks


class Identity:
    """One set of files, which never changes. Raises `ConfigError` if they cannot be loaded."""

    def __init__(self, pems: Pems) -> None:
        self.pems = pems
        self.server_context = self._context(ssl.PROTOCOL_TLS_SERVER, [HTTP2, FEEDLINE])
        self.server_context.num_tickets = 0  # a resumed session would skip the check of its certificate
        self.client_context = self._context(ssl.PROTOCOL_TLS_CLIENT, [FEEDLINE])

    @functools.cached_property
    def names(self) -> list[str]:
        """The hosts that the certificate names."""
        # The standard library's only way to read a certificate that may not pass a handshake.
        decode = ssl._ssl._test_decode_cert  # type: ignore[attr-defined]
        with _nameless_file(self.pems.chain) as chain:
            return certificate_names(decode(_path(chain)))

    def flaw(self, as_server: bool) -> str | None:
        """Why a peer with the same authorities would refuse this certificate now."""
        try:
            self._meet_itself(as_server)
        except ssl.SSLError as error:
            return f"tls.crt does not pass against ca.crt: {describe(error)}"
        return "tls.crt names no host" if as_server and not self.names else None

    @contextmanager
    def exported(self) -> Iterator[int]:
        """A descriptor for `import_identity`, in another process."""
        with _nameless_file(b"\0".join(self.pems)) as file:
            yield file.fileno()

    def _context(self, protocol: int, spoken: list[str]) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False  # OpenSSL takes one name, and a server may go by any of several
        context.verify_mode = ssl.CERT_REQUIRED
        context.set_alpn_protocols(spoken)
        # From copies, since the folder may change between one file and the next.
        with _nameless_file(self.pems.chain) as chain, _nameless_file(self.pems.key) as key:
            try:
                context.load_cert_chain(_path(chain), _path(key), password=_refuse_password)
            except ssl.SSLError as error:
                if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                    raise ConfigError("tls.key is not the key of tls.crt") from None
                raise ConfigError(
                    f"tls.crt or tls.key is not whole, usable PEM ({describe(error)})"
                ) from None
        with _nameless_file(self.pems.authorities) as authorities:
            try:
                context.load_verify_locations(_path(authorities))
            except ssl.SSLError as error:
                raise ConfigError(f"ca.crt is not whole PEM certificates ({describe(error)})") from None
        return context

    def _meet_itself(self, as_server: bool) -> None:
        """A handshake in memory."""
        context = self.client_context
        if not as_server:
            context = self._context(ssl.PROTOCOL_TLS_CLIENT, [FEEDLINE])
            context.verify_mode = ssl.CERT_NONE
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = context.wrap_bio(down, up)
        server = self.server_context.wrap_bio(up, down, server_side=True)
        for end in (client, server) * 3:
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()


class IdentityFolder:
    """The newest usable set in a folder with cert-manager's layout. Safe to share between threads."""

    def __init__(self, path: Path, as_server: bool) -> None:
        self._path = path
        self._as_server = as_server
        self._lock = threading.Lock()
        self._complaint = ""
        try:
            self._identity = Identity(self._read_steadily())
        except (ConfigError, OSError) as error:
            raise ConfigError(f"cannot use the TLS folder {path}: {error}") from None
        if flaw := self._identity.flaw(as_server):
            log.warning("peers are likely to refuse the certificate in %s: %s", path, flaw)

    def current(self) -> Identity:
        """Reads the files each time. That costs far less than a handshake, and no change can be missed."""
        with self._lock:
            try:
                if self._read() != self._identity.pems:
                    self._adopt(Identity(self._read_steadily()))
                self._complaint = ""
            except (ConfigError, OSError) as error:
                if str(error) != self._complaint:
                    log.warning(
                        "keeping the old certificates, as those in %s are unusable: %s", self._path, error
                    )
                self._complaint = str(error)
            return self._identity

    def _adopt(self, new: Identity) -> None:
        if (flaw := new.flaw(self._as_server)) and not self._identity.flaw(self._as_server):
            raise ConfigError(flaw)
        self._identity = new
        log.info("loaded new certificates from %s", self._path)

    def _read_steadily(self) -> Pems:
        """Until two readings agree, since Kubernetes may swap the folder's contents in the middle of one."""
        pems = self._read()
        for _ in range(_MOST_READS):
            earlier, pems = pems, self._read()
            if pems == earlier:
                break
        return pems

    def _read(self) -> Pems:
        return Pems(*(_read_file(self._path / name) for name in FILES))


def import_identity(fd: int) -> Identity:
    return _parse_export(os.pread(fd, os.fstat(fd).st_size, 0))


def certificate_names(certificate: Any) -> list[str]:
    """The hosts in what `getpeercert` returns. The common name counts only if there is no other name."""
    if alternatives := certificate.get("subjectAltName"):
        return [name for kind, name in alternatives if kind in ("DNS", "IP Address")]
    return [name for part in certificate["subject"] for kind, name in part if kind == "commonName"]


def describe(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return error.verify_message
    return (getattr(error, "reason", None) or "malformed").lower().replace("_", " ")


@functools.lru_cache(maxsize=1)
def _parse_export(data: bytes) -> Identity:
    return Identity(Pems(*data.split(b"\0")))


def _read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path.name}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path.name} is past the limit of {MAX_FILE_BYTES} bytes")
    if b"\0" in data or b"-----BEGIN " not in data:
        raise ConfigError(f"{path.name} is {'not PEM' if data else 'empty'}")
    return data


def _refuse_password() -> bytes:
    # OpenSSL would ask on the terminal.
    raise ConfigError("tls.key is encrypted, and must not be")


@contextmanager
def _nameless_file(data: bytes) -> Iterator[IO[bytes]]:
    in_memory = hasattr(os, "memfd_create")
    with open(os.memfd_create("feedline-tls"), "wb") if in_memory else tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        yield file


def _path(file: IO[bytes]) -> str:
    return f"/proc/self/fd/{file.fileno()}"
