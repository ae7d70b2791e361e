"""TLS for a Ray cluster whose hosts share a secret token.

Each host derives the same certificate authority from the token, and signs a certificate of its own with it. So the
token, which travels over SSH, is all that a host needs, and nobody without it can connect or listen in.
"""

import hashlib
import ipaddress
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

AUTHORITY_FILE, HOST_FILE = "authority.pem", "host.pem"  # the second holds the host's certificate and its key
_VALID = datetime(2020, 1, 1, tzinfo=UTC), datetime(2120, 1, 1, tzinfo=UTC)  # whatever a host's clock says


def write_certificates(folder: Path, token: bytes, ip: str) -> None:
    """Writes the two files for the host at `ip`. The folder must be private."""
    secret = hashlib.sha256(b"graft certificate authority\0" + token.strip()).digest()[:31]  # below the curve's order
    authority_key = ec.derive_private_key(int.from_bytes(secret), ec.SECP256R1())
    host_key = ec.generate_private_key(ec.SECP256R1())

    def signed(name: str, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
        builder = x509.CertificateBuilder(
            _name("graft"), _name(name), key.public_key(), x509.random_serial_number(), *_VALID
        )
        certificate = builder.add_extension(extension, critical=False).sign(authority_key, hashes.SHA256())
        return certificate.public_bytes(serialization.Encoding.PEM)

    addresses = [x509.IPAddress(ipaddress.ip_address(address)) for address in (ip, "127.0.0.1")]
    host = signed(ip, host_key, x509.SubjectAlternativeName([*addresses, x509.DNSName("localhost")]))
    key = host_key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / AUTHORITY_FILE).write_bytes(signed("graft", authority_key, x509.BasicConstraints(True, 0)))
    (folder / HOST_FILE).touch(0o600)
    (folder / HOST_FILE).write_bytes(host + key)


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
