"""Secures the control path and the row path with a token and TLS, and sets gRPC up at each end."""

import functools
import hashlib
import socket
import ssl
import tempfile
from dataclasses import dataclass, field

import grpc

from towerfeed_protos.limits import MESSAGE_BYTES_MAX, MIB

DEFAULT_PORT = 7460
# gRPC answers pings on its own threads, so a peer that holds the GIL for minutes is alive and a frozen one is not.
PING_INTERVAL_S = 3
PING_TIMEOUT_S = 8
# How long a new connection has to show its token.
HANDSHAKE_TIMEOUT_S = 5

_BOTH_ENDS = [
    ("grpc.max_receive_message_length", MESSAGE_BYTES_MAX),
    ("grpc.keepalive_time_ms", PING_INTERVAL_S * 1000),
    ("grpc.keepalive_timeout_ms", PING_TIMEOUT_S * 1000),
    ("grpc.http2.ping_timeout_ms", PING_TIMEOUT_S * 1000),
    ("grpc.http2.max_pings_without_data", 0),
    # gRPC would follow nearly every message with a ping, to size its window. A fixed window saves a quarter of the CPU.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 * MIB),
]
_WAITING_CALLS_MAX = 16_384
SERVER_OPTIONS = [
    *_BOTH_ENDS,
    ("grpc.so_reuseport", 0),  # otherwise a second service could share the port unnoticed
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.server_handshake_timeout_ms", HANDSHAKE_TIMEOUT_S * 1000),
    ("grpc.max_connection_idle_ms", HANDSHAKE_TIMEOUT_S * 1000),
    # A cluster's workers and ranks may all call at once. By default gRPC cancels calls once 1,000 wait to be accepted.
    ("grpc.server.max_pending_requests", _WAITING_CALLS_MAX),
    ("grpc.server.max_pending_requests_hard_limit", _WAITING_CALLS_MAX),
    ("grpc.server_max_unrequested_time_in_server", 300),  # seconds; it would also cancel those that have waited for 30
]
CLIENT_OPTIONS = [
    *_BOTH_ENDS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.enable_retries", 0),
]


@dataclass(frozen=True)
class Credentials:
    """A client's token, and the certificate and name by which it verifies the service."""

    token: str = field(repr=False)
    tls_ca: str | None = None  # PEM
    tls_name: str | None = None  # what the certificate must be for, on both paths

    @functools.cached_property
    def digest(self) -> bytes:
        # A digest has one length and is valid metadata, whatever the token.
        return hashlib.sha256(self.token.encode(errors="surrogateescape")).digest()

    @property
    def metadata(self) -> tuple[tuple[str, str]]:
        return (("authorization", f"Bearer {self.digest.hex()}"),)

    def channel(self, address: str) -> grpc.Channel:
        if self.tls_ca is None:
            return grpc.insecure_channel(address, CLIENT_OPTIONS)
        options = [*CLIENT_OPTIONS, ("grpc.ssl_target_name_override", self.tls_name)]
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(self.tls_ca.encode()), options)

    def tls_context(self) -> ssl.SSLContext | None:
        if self.tls_ca is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=self.tls_ca)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the service's own certificate may stand for its CA
        return context


def server_tls_context(pem: str) -> ssl.SSLContext:
    """Returns a server's TLS context, given the PEM text of its key and its certificates."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile("w") as file:  # ssl reads keys only from files; only its owner can read this one
        file.write(pem)
        file.flush()
        context.load_cert_chain(file.name, password="")  # otherwise ssl would prompt for a password
    return context


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def address_family(host: str) -> socket.AddressFamily:
    """Returns IPv6 for an IPv6 address, and IPv4 for an IPv4 address or a host's name."""
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)
