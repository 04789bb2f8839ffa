"""The `oauth` table of a remote server's entry."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from keelson_mcp.settings.base import Section, Template

_REDIRECT_URI = re.compile(r"http://(?:localhost|127\.0\.0\.1):([0-9]{1,5})(?:/[^\s{}#]*)?")
_BROWSER_KEYS = frozenset({"redirect_uri", "client_metadata_url", "assume_pkce"})


def _check_redirect_uri(uri: str) -> str:
    if not (match := _REDIRECT_URI.fullmatch(uri)) or not 0 < int(match[1]) < 65536:
        raise ValueError("it should be http://localhost:PORT/PATH or http://127.0.0.1:PORT/PATH")
    return uri


class OAuthSettings(Section):
    grant: Literal["authorization_code", "client_credentials"] = "authorization_code"
    client_id: Template | None = None
    client_secret: Template | None = None
    private_key: Template | None = None
    """A PEM key that signs the client's assertions (`private_key_jwt`), in place of a secret."""
    signing_algorithm: Literal[
        "RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"
    ] = "RS256"
    client_metadata_url: str | None = None
    """A client ID metadata document, for an issuer that takes its address as a client id."""
    redirect_uri: Annotated[str, AfterValidator(_check_redirect_uri)] | None = None
    scopes: list[Annotated[str, Field(pattern=r"^\S+$")]] | None = None
    issuer: str | None = None
    """The issuer to use, whichever the server lists."""
    resource: str | None = None
    """The resource to ask tokens for, whichever the server publishes."""
    allow_issuer_mismatch: bool = False
    assume_pkce: bool = False

    @model_validator(mode="after")
    def _check_client(self) -> Self:
        if self.private_key and self.client_secret:
            raise ValueError("it has both a client_secret and a private_key; keep one")
        if self.client_metadata_url and self.client_id:
            raise ValueError("it has both a client_id and a client_metadata_url; keep one")
        if self.private_key and not self.client_id:
            raise ValueError("a private_key needs its client_id; add that")
        if self.grant == "client_credentials":
            if not (self.issuer and self.client_id and (self.client_secret or self.private_key)):
                raise ValueError("this grant needs issuer, client_id, and client_secret or private_key")
            if stray := sorted(_BROWSER_KEYS & self.model_fields_set):
                raise ValueError(f"this grant opens no browser; take out {' and '.join(stray)}")
        return self

    def templates(self) -> list[str]:
        """Every value that may hold variables."""
        return [text for text in (self.client_id, self.client_secret, self.private_key) if text]
