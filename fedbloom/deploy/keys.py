"""The server's certificate and the sites' keys."""

import datetime
import hashlib
import ipaddress
import os
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fedbloom.errors import SettingsError, explained

_VALID = datetime.timedelta(days=5 * 365)


def _write_private(path: Path, key: ec.EllipticCurvePrivateKey, form: PrivateFormat) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(key.private_bytes(Encoding.PEM, form, serialization.NoEncryption()))


def make_site_key(site: Path, name: str) -> Path:
    """Writes node.key, and returns the file with its public half."""
    key, public = ec.generate_private_key(ec.SECP384R1()), site / f"{name}.pub"
    _write_private(site / "node.key", key, PrivateFormat.OpenSSH)
    text = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    public.write_bytes(text + b"\n")
    return public


def public(path: Path) -> str:
    """A public key, or a private key's public half."""
    with explained(SettingsError, f"{path} is not a key from `fedbloom deploy key`"):
        data = path.read_bytes()
        if path.suffix == ".pub":
            key = serialization.load_ssh_public_key(data)
        else:
            key = serialization.load_ssh_private_key(data, None).public_key()
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def fingerprint(path: Path) -> str:
    return of_public(public(path))


def of_public(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def make_certificates(server: Path, host: str) -> None:
    """Writes ca.crt, server.pem and server.key. The CA's key is not kept."""
    ca_key, key = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    now = datetime.datetime.now(datetime.UTC)

    def begin(name: str, owner: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        signs = owner is ca_key
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN=fedbloom {n}") for n in ("CA", name))
        public, first, last = owner.public_key(), now - datetime.timedelta(days=1), now + _VALID
        usage = x509.KeyUsage(True, False, False, False, False, signs, signs, False, False)
        authority = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
        return (
            x509.CertificateBuilder(
                issuer, subject, public, x509.random_serial_number(), first, last
            )
            .add_extension(x509.BasicConstraints(signs, None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
            .add_extension(authority, critical=False)
        )

    # The proxy, and a rehearsal's sites, reach it over loopback.
    names = x509.SubjectAlternativeName(map(_name, dict.fromkeys([host, "127.0.0.1"])))
    leaf = begin("server", key).add_extension(names, critical=False)
    leaf = leaf.add_extension(x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), critical=False)
    for file, builder in (("ca.crt", begin("CA", ca_key)), ("server.pem", leaf)):
        signed = builder.sign(ca_key, hashes.SHA384())
        (server / file).write_bytes(signed.public_bytes(Encoding.PEM))
    _write_private(server / "server.key", key, PrivateFormat.PKCS8)


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
