"""TLS certificates and node keys, in the formats that Flower reads. Nothing is overwritten."""

import contextlib
import ipaddress
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedmoo_app.base.errors import FedmooError

_AUTHORITY_DAYS, _SERVER_DAYS = 3650, 825
# The SuperLink's own ServerApp reaches it over loopback, and checks the same certificate.
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_FILE_NAME = re.compile(r"\w[\w.-]{0,99}")
_LABEL = r"(?!-)[A-Za-z0-9-]{1,63}(?<!-)"
# A name does not end in a number, which would be a mistyped address.
_HOST_NAME = re.compile(rf"(?=.{{1,253}}\Z)({_LABEL}\.)*(?![0-9]+\Z){_LABEL}")

_Key = ec.EllipticCurvePrivateKey
_Files = dict[Path, bytes]


@dataclass(frozen=True)
class KeyFolder:
    path: Path

    @property
    def authority(self) -> Path:
        return self.path / "ca.crt"

    @property
    def certificate(self) -> Path:
        return self.path / "server.crt"

    @property
    def server_key(self) -> Path:
        return self.path / "server.key"

    def site_key(self, site: str) -> Path:
        return self.path / "sites" / f"{site}.key"

    def public_key(self, site: str) -> Path:
        return self.path / "sites" / f"{site}.pub"

    def complete(self, hosts: Sequence[str], sites: Sequence[str]) -> list[Path]:
        """Write whatever is missing for these hosts and sites, and return the new files."""
        try:
            files = self._server_files(hosts) if hosts else {}
            for site in sites:
                files |= self._site_files(site)
            for path, content in files.items():
                write_new(path, content)
        except OSError as error:
            raise FedmooError(f"Cannot use {error.filename}: {error.strerror}.") from None
        except (ValueError, TypeError, x509.ExtensionNotFound) as error:
            problem = "holds a damaged or encrypted key or certificate"
            raise FedmooError(f"{self.path} {problem}: {error}") from None
        return list(files)

    def _server_files(self, hosts: Sequence[str]) -> _Files:
        names = {host: _host_name(host) for host in (*hosts, *_LOOPBACK)}
        if _both_exist(self.certificate, self.server_key):
            extensions = x509.load_pem_x509_certificate(self.certificate.read_bytes()).extensions
            valid = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            if lacking := [host for host in hosts if names[host] not in valid]:
                raise FedmooError(
                    f"{self.certificate} is not valid for {lacking[0]}. Move it and "
                    f"{self.server_key.name} away to get new ones from the same CA."
                )
            return {}
        files, signer_path = {}, self.path / "ca.key"
        if _both_exist(self.authority, signer_path):
            authority = x509.load_pem_x509_certificate(self.authority.read_bytes())
            signer = serialization.load_pem_private_key(signer_path.read_bytes(), None)
            if not isinstance(signer, _Key) or signer.public_key() != authority.public_key():
                raise FedmooError(f"{signer_path} is not the EC key of {self.authority}.")
        else:
            signer = _new_key()
            authority = _authority(signer)
            files[signer_path] = _private_bytes(signer, PrivateFormat.PKCS8)
            files[self.authority] = authority.public_bytes(Encoding.PEM)
        key = _new_key()
        certificate = _server_certificate(key, list(names.values()), authority.subject, signer)
        files[self.server_key] = _private_bytes(key, PrivateFormat.PKCS8)
        files[self.certificate] = certificate.public_bytes(Encoding.PEM)
        return files

    def _site_files(self, site: str) -> _Files:
        check_site_name(site)
        # The private key may have moved to its site.
        if self.public_key(site).exists() or _both_exist(
            self.site_key(site), self.public_key(site)
        ):
            return {}
        # Every request carries the public key and a signature, which are shorter than with P-384.
        key = ec.generate_private_key(ec.SECP256R1())
        public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
        return {
            self.site_key(site): _private_bytes(key, PrivateFormat.OpenSSH),
            self.public_key(site): public + b"\n",
        }


def check_site_name(site: str) -> None:
    """Units and scripts take such a name without quoting."""
    if not _FILE_NAME.fullmatch(site):
        raise FedmooError(f"{site!r} cannot name a key file. Example: north-2")


def _both_exist(one: Path, other: Path) -> bool:
    for present, absent in ((one, other), (other, one)):
        if present.exists() and not absent.exists():
            raise FedmooError(f"There is {present} but no {absent.name}; restore or move it.")
    return one.exists()


def write_new(path: Path, content: bytes) -> None:
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir(mode=0o700)
    mode = 0o600 if path.suffix == ".key" else 0o644
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)


def _new_key() -> _Key:
    return ec.generate_private_key(ec.SECP384R1())


def _private_bytes(key: _Key, layout: PrivateFormat) -> bytes:
    return key.private_bytes(Encoding.PEM, layout, serialization.NoEncryption())


def _host_name(host: str) -> x509.GeneralName:
    if _HOST_NAME.fullmatch(host):
        return x509.DNSName(host.lower())
    # Python takes any text after "%" for an IPv6 zone, which means nothing on another machine.
    if "%" not in host:
        with contextlib.suppress(ValueError):
            return x509.IPAddress(ipaddress.ip_address(host))
    problem = "is not a host name or IP address; leave out any scheme, port, brackets and %zone"
    raise FedmooError(f"{host!r} {problem}. Example: link.example.org")


def _authority(key: _Key) -> x509.Certificate:
    name = _common_name("fedmoo federation CA")
    usage = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        _draft(name, key, name, _AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
        .sign(key, hashes.SHA384())
    )


def _server_certificate(
    key: _Key, names: list[x509.GeneralName], issuer: x509.Name, signer: _Key
) -> x509.Certificate:
    signer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    return (
        _draft(_common_name("fedmoo SuperLink"), key, issuer, _SERVER_DAYS)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(signer_id, critical=False)
        .sign(signer, hashes.SHA384())
    )


def _draft(subject: x509.Name, key: _Key, issuer: x509.Name, days: int) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # A site's clock may be behind.
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=days),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _common_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
