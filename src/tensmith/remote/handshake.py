"""How a connection starts: versions, then TLS if the listener has it, then each end's proof of the token."""

import hmac
import secrets
import socket
import ssl
import struct

from tensmith.base.errors import RemoteError
from tensmith.remote import arguments
from tensmith.remote.errors import Disconnected, ProtocolError, error_fields, error_from
from tensmith.remote.security import Credentials
from tensmith.remote.wire import CONTROL_LIMITS, STRANGER_LIMITS, Channel, Fields, field, seconds_field

VERSION = 1
HANDSHAKE_SECONDS = 10.0

_MAGIC = b"TENSMITH"
_GREETING = struct.Struct("<8sHc?")  # the same in every version: magic, version, role, whether TLS follows
_ROLES = {"client": b"c", "server": b"s", "tracker": b"t"}


def dial(address: str, role: str, credentials: Credentials) -> tuple[Channel, float]:
    """An authenticated channel to the `role` at `address`, and the heartbeat timeout that it sets."""
    host, port = arguments.split_address(address)
    try:
        channel = Channel(socket.create_connection((host, port), HANDSHAKE_SECONDS), STRANGER_LIMITS)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Disconnected(f"cannot reach the {role} at {address}: {reason}") from None
    try:
        try:
            _greet_listener(channel, host, role, credentials)
            return channel, _prove_to_listener(channel, role, credentials)
        except ssl.SSLCertVerificationError as error:
            advice = (
                "" if credentials.tls.authority else "; to trust it, give --tls-authority or Tls(authority=)"
            )
            raise RemoteError(f"TLS failed: {error.verify_message}{advice}") from None
        except OSError as error:
            raise Disconnected(error.strerror or str(error)) from None
    except BaseException as error:
        channel.close()
        if isinstance(error, RemoteError):
            raise type(error)(f"cannot use the {role} at {address}: {error}") from None
        raise


def admit(
    channel: Channel, role: str, credentials: Credentials, context: ssl.SSLContext | None, heartbeat: float
) -> None:
    """The listener's side. It raises `RemoteError` or `OSError` unless the peer has the token."""
    if (version := _exchange_greetings(channel, role, context is not None)[0]) != VERSION:
        raise RemoteError(f"it speaks protocol version {version}, not {VERSION}")
    if context:
        _start_tls(channel, context, None)
    challenge = secrets.token_hex(32)
    channel.send(op="challenge", nonce=challenge)
    answer = expect(channel.receive()[0], "answer")
    nonces = challenge, field(answer, "nonce", str)
    if not _matches(answer, _proof(credentials, "client", role, nonces)):
        channel.send(**error_fields(RemoteError("the token is wrong")))
        raise RemoteError("its token is wrong")
    channel.send(op="welcome", proof=_proof(credentials, role, "client", nonces), heartbeat_timeout=heartbeat)
    channel.limits = CONTROL_LIMITS


def expect(fields: Fields, operation: str) -> Fields:
    if fields["op"] == "error":
        raise error_from(fields)
    if fields["op"] != operation:
        raise ProtocolError(f"expected the message '{operation}', not {fields['op']!r:.40}")
    return fields


def _exchange_greetings(channel: Channel, role: str, tls: bool) -> tuple[int, bytes, bool]:
    channel.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    channel.allow(HANDSHAKE_SECONDS)
    channel.send_frame([_GREETING.pack(_MAGIC, VERSION, _ROLES[role], tls)])
    magic, version, their_role, their_tls = _GREETING.unpack(channel.read(_GREETING.size))
    if magic != _MAGIC:
        raise RemoteError("it does not speak Tensmith's protocol")
    return version, their_role, their_tls


def _greet_listener(channel: Channel, host: str, role: str, credentials: Credentials) -> None:
    version, their_role, tls = _exchange_greetings(channel, "client", False)
    if version != VERSION:
        raise RemoteError(
            f"it speaks protocol version {version}, and this release speaks {VERSION}; upgrade the older one"
        )
    if their_role != _ROLES[role]:
        raise RemoteError(f"it is a {'server' if role == 'tracker' else 'tracker'}, not a {role}")
    if tls:
        _start_tls(channel, credentials.dialling_context(), host)
    elif credentials.tls.authority is not None:
        raise RemoteError("it does not offer TLS, but an authority was given to check it against")
    elif not (credentials.insecure or arguments.is_loopback(channel.socket.getpeername()[0])):
        raise RemoteError(
            "it is not on loopback and does not offer TLS; insecure=True or --insecure waives that"
        )


def _start_tls(channel: Channel, context: ssl.SSLContext, host: str | None) -> None:
    channel.socket = secured = context.wrap_socket(
        channel.socket, server_side=host is None, server_hostname=host, do_handshake_on_connect=False
    )
    secured.do_handshake()


def _prove_to_listener(channel: Channel, role: str, credentials: Credentials) -> float:
    nonces = field(expect(channel.receive()[0], "challenge"), "nonce", str), secrets.token_hex(32)
    channel.send(op="answer", nonce=nonces[1], proof=_proof(credentials, "client", role, nonces))
    welcome = expect(channel.receive()[0], "welcome")
    if not _matches(welcome, _proof(credentials, role, "client", nonces)):
        raise RemoteError("it could not prove that it has the token")
    channel.limits = CONTROL_LIMITS
    return min(seconds_field(welcome, "heartbeat_timeout"), arguments.MAX_SECONDS)


def _proof(credentials: Credentials, prover: str, verifier: str, nonces: tuple[str, str]) -> str:
    """Naming both ends keeps a proof from being reflected back as the other's."""
    return credentials.proof(*(part.encode(errors="replace") for part in (prover, verifier, *nonces)))


def _matches(fields: Fields, proof: str) -> bool:
    return hmac.compare_digest(field(fields, "proof", str).encode(errors="replace"), proof.encode())
