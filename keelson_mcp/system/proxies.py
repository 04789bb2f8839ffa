"""Which proxy an environment names for an address."""

import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy")


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def proxy_for(url: str, env: Mapping[str, str]) -> str | None:
    """The proxy that this environment names for a URL. Loopback is never proxied: it means this machine."""

    def setting(kind: str) -> str:
        return env.get(f"{kind}_proxy") or env.get(f"{kind.upper()}_PROXY") or ""

    proxy = setting("https" if url.startswith(("https:", "wss:")) else "http") or setting("all")
    if not proxy or is_loopback(url):
        return None
    from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

    if proxy_bypass_environment(urlsplit(url).netloc, {"no": setting("no")}):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
