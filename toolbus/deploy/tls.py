"""Certificates for the nodes: from a private authority, or the user's own."""

import datetime
import ipaddress
import re
import ssl
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from toolbus.deploy.files import explained
from toolbus_contracts.errors import ConfigError

VALID_DAYS = 3650
_PEM_BLOCK = re.compile(r"-----BEGIN ([A-Z ]+)-----.*?-----END \1-----", re.DOTALL)


class OwnCertificate(NamedTuple):
    """PEM files. The certificate must name every node and, in a cluster, also be valid for a TLS client."""

    cert: Path
    key: Path
    ca: Path


class NodeCertificate(NamedTuple):
    cert: bytes
    key: bytes


class Certificates(NamedTuple):
    ca: str
    nodes: list[NodeCertificate]


def read_certificates(own: OwnCertificate, hosts: Sequence[str]) -> Certificates:
    """Refuses files with which a client, or another node, could not connect to each of the hosts."""
    cert, ca = _read_pem(own.cert, "CERTIFICATE"), _read_pem(own.ca, "CERTIFICATE")
    key = _read_pem(own.key, "PRIVATE KEY")
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        # The ssl module takes a key only from a file.
        with tempfile.NamedTemporaryFile("w") as both:
            both.write(cert + key)
            both.flush()
            for context in (server, client):
                context.load_cert_chain(both.name, password="")
    except ssl.SSLError:
        raise ConfigError(f"{own.key} is not the key of {own.cert}, or it is locked with a password.") from None
    try:
        for context in (server, client):
            context.load_verify_locations(cadata=ca)
        if len(hosts) > 1:
            server.verify_mode = ssl.CERT_REQUIRED
        for host in hosts:
            _shake_hands(server, client, host)
    except ssl.SSLError as error:
        cause = getattr(error, "verify_message", str(error)).rstrip(".")
        needs = "name every node, be signed by that authority and, in a cluster, allow client use too"
        raise ConfigError(f"{own.cert} fails a check against {own.ca} ({cause}). It must {needs}.") from None
    return Certificates(ca, [NodeCertificate(cert.encode(), key.encode())] * len(hosts))


def _read_pem(path: Path, label: str) -> str:
    """Only the blocks with this label: the authority's file goes into every credentials file, and may hold its key."""
    with explained(f"read {path}"):
        text = Path(path).read_text("ascii", errors="ignore")
    blocks = [block[0] + "\n" for block in _PEM_BLOCK.finditer(text) if block[1].endswith(label)]
    if not blocks:
        raise ConfigError(f"{path} holds no {label.lower()} as PEM text in ASCII or UTF-8.")
    return "".join(blocks)


def _shake_hands(server: ssl.SSLContext, client: ssl.SSLContext, host: str) -> None:
    """In memory. Two turns for each side complete a TLS 1.3 handshake."""
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    caller = client.wrap_bio(to_client, to_server, server_hostname=host)
    listener = server.wrap_bio(to_server, to_client, server_side=True)
    for side in (caller, listener, caller, listener):
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()


def generate_certificates(hosts: Sequence[str]) -> Certificates:
    """The authority's key is never stored, so nobody can make another certificate that clients would trust."""
    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec
        from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
    except ImportError:
        raise ConfigError('Making certificates needs the `tls` extra. In a checkout: pip install ".[tls]"') from None

    pem = serialization.Encoding.PEM
    now = datetime.datetime.now(datetime.UTC)
    ca_key = ec.generate_private_key(ec.SECP256R1())
    ca_name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "toolbus authority")])

    def draft(name: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        # Python 3.13 and later refuse a chain without the key usage and the key identifiers.
        is_ca = key is ca_key
        usage = x509.KeyUsage(
            digital_signature=True,
            key_cert_sign=is_ca,
            crl_sign=is_ca,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        return (
            x509.CertificateBuilder()
            .subject_name(name)
            .issuer_name(ca_name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - datetime.timedelta(days=1))
            .not_valid_after(now + datetime.timedelta(days=VALID_DAYS))
            .add_extension(x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), critical=False)
        )

    def alternative_name(host: str) -> x509.GeneralName:
        try:
            return x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            return x509.DNSName(host)

    def issue(host: str) -> NodeCertificate:
        key = ec.generate_private_key(ec.SECP256R1())
        # Loopback too, for a client on the node's own machine or behind a published container port.
        names = map(alternative_name, dict.fromkeys([host, "localhost", "127.0.0.1", "::1"]))
        # A node is a TLS client when it dials another node.
        purposes = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        cert = (
            draft(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "toolbus node")]), key)
            .add_extension(x509.SubjectAlternativeName(list(names)), critical=False)
            .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
            .sign(ca_key, hashes.SHA256())
        )
        key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return NodeCertificate(cert.public_bytes(pem), key_pem)

    ca = draft(ca_name, ca_key).sign(ca_key, hashes.SHA256())
    return Certificates(ca.public_bytes(pem).decode(), [issue(host) for host in hosts])
