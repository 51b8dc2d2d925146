"""The token, and the TLS settings."""

import hmac
import os
import ssl
from dataclasses import dataclass
from typing import TypeAlias

from tensmith.base.errors import InputError
from tensmith.base.files import checked_path

TOKEN_VARIABLE = "TENSMITH_TOKEN"
TOKEN_FILE_VARIABLE = "TENSMITH_TOKEN_FILE"
_MAX_TOKEN_BYTES = 4096

TokenLike: TypeAlias = str | bytes | os.PathLike[str] | None


@dataclass(frozen=True)
class Tls:
    """PEM files: the `certificate` and `private_key` to listen with, and the `authority` to trust."""

    certificate: str | os.PathLike[str] | None = None
    private_key: str | os.PathLike[str] | None = None
    authority: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        for name, path in vars(self).items():
            if path is not None:
                checked_path(path, f"the {name.replace('_', ' ')}")


class Credentials:
    """All that one end needs to trust another. It never shows the token."""

    def __init__(self, token: TokenLike, tls: Tls | None, insecure: bool) -> None:
        if tls is not None and not isinstance(tls, Tls):
            raise InputError(f"tls must be a tensmith.remote.Tls, not {type(tls).__name__}")
        self._token = _find_token(token)
        self.tls, self.insecure = tls or Tls(), insecure

    def proof(self, *parts: bytes) -> str:
        return hmac.new(self._token, b"\0".join(parts), "sha256").hexdigest()

    def listening_context(self) -> ssl.SSLContext | None:
        if self.tls.certificate is None:
            if self.tls.private_key is not None:
                raise InputError("a private key was given without its certificate")
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        try:
            # With no password given, OpenSSL would wait for one at the terminal.
            context.load_cert_chain(self.tls.certificate, self.tls.private_key, password="")
        except OSError as error:
            raise InputError(
                f"cannot use the certificate '{self.tls.certificate}' with its unencrypted key: {error}"
            ) from None
        return context

    def dialling_context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.tls.authority)
        except OSError as error:
            raise InputError(f"cannot use the authority '{self.tls.authority}': {error}") from None
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        return context


def _find_token(token: TokenLike) -> bytes:
    if token is None:
        if file := os.environ.get(TOKEN_FILE_VARIABLE):
            return _read_token(file)
        token = os.environ.get(TOKEN_VARIABLE, "")
    if isinstance(token, os.PathLike):
        return _read_token(token)
    if not isinstance(token, str | bytes):
        raise InputError(f"a token must be text or the Path of a file, not {type(token).__name__}")
    if not (secret := os.fsencode(token).strip()):
        raise InputError(
            f"a token is needed: put it in a file that --token-file or {TOKEN_FILE_VARIABLE} names, "
            f"or in {TOKEN_VARIABLE}, or pass token="
        )
    return secret


def _read_token(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_TOKEN_BYTES + 1)
    except OSError as error:
        # The name is left out, in case it is the token itself, given in the wrong place.
        raise InputError(f"cannot read the token file: {error.strerror}") from None
    if not content.strip() or len(content) > _MAX_TOKEN_BYTES:
        raise InputError(f"the token file '{path}' must hold 1 to {_MAX_TOKEN_BYTES} bytes")
    return content.strip()
