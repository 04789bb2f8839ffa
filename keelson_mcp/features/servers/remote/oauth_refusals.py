"""The errors of the SDK's OAuth client, as refusals whose remedies a user can follow."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from mcp.client import oauth as sdk

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.remote.oauth import login_required

_SDK_ADVICE = re.compile(r"\. [^.]*ServerSettings.*")
"""The last sentence of some messages, which names an argument of the SDK."""
_REMEDIES = {
    "issuer_mismatch": "If you trust the second issuer, name it as `oauth.issuer` in {table}. If the "
    "metadata is only at the first, set `oauth.allow_issuer_mismatch = true`.",
    "iss_mismatch": "If you trust the issuer that answered, name it as `oauth.issuer` in {table}.",
    "issuer_not_listed": "Name the client's issuer as `oauth.issuer` in {table}.",
    "pkce_not_advertised": "If it supports S256 and lists no methods, set `oauth.assume_pkce = true` in "
    "{table}.",
    "resource_mismatch": "Check the url in {table}. If it is right, name the resource as `oauth.resource`.",
    "insecure_server_url": "Use https://, or add `insecure = true` to {table}.",
    "client_rejected": "Correct the client in `oauth` of {table}.",
}
"""By the error's `reason`."""


@contextmanager
def refusing(id: str, *, browser: bool = True) -> Iterator[None]:
    """`browser` is false for client credentials, where no login by the user can help."""
    try:
        yield
    except sdk.OAuthError as error:
        raise _refusal(id, error, browser) from None


def credentials_refused(id: str, cause: str, remedy: str = "") -> Refusal:
    return Refusal(
        "login_required",
        f"The client credentials of {id} do not work: {cause}.",
        remedy or f"Correct `oauth` in [servers.{id}]. `keelson-mcp login {id}` tries it.",
    )


def _refusal(id: str, error: sdk.OAuthError, browser: bool) -> Refusal:
    if isinstance(error.__cause__, Refusal):
        return error.__cause__  # The vault's, or the route's.
    cause = _SDK_ADVICE.sub("", str(error))
    remedy = _REMEDIES.get(error.reason, "").format(table=f"[servers.{id}]")
    match error:
        case sdk.OAuthUnavailableError():
            message = f"The issuer of {id} is unavailable: {cause}."
            return Refusal("issuer_unavailable", message, "Nothing is lost; try again shortly.")
        case _ if not browser:
            return credentials_refused(id, cause, remedy)
        case sdk.AuthorizationRequiredError():
            return login_required(id, f"its tokens no longer work ({cause})")
        case sdk.PreRegistrationRequiredError():
            return Refusal(
                "registration_required",
                f"The issuer of {id}, {error.issuer}, does not register clients by itself.",
                f"Register one there with the redirect URI {error.redirect_uri}, and add "
                f'`oauth = {{ client_id = "…", redirect_uri = "…" }}` to [servers.{id}]. If the issuer '
                "takes client ID metadata documents, `oauth.client_metadata_url` does instead.",
            )
    again = f"{remedy} Then run" if remedy else "Run"
    return Refusal(
        "login_failed", f"The login to {id} failed: {cause}.", f"{again} `keelson-mcp login {id}`."
    )
