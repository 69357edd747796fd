"""Which proxy, if any, the usual variables name for a server."""

import ipaddress
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from streamer.errors import OptionError, SourceError
from streamer.urls import Origin, basic_credentials, origin_of, scheme_of


class Proxy(NamedTuple):
    origin: Origin
    headers: Mapping[str, str]


def proxy_for(server: Origin, variables: Mapping[str, str]) -> Proxy | None:
    """`variables` are as `urllib.request.getproxies` gives them."""
    key = server.scheme if server.scheme in variables else "all"
    url = variables.get(key)
    if not url or any(_exempts(rule, server) for rule in variables.get("no", "").split(",")):
        return None
    url = url if scheme_of(url) else f"http://{url}"
    with suppress(OptionError):
        if scheme_of(url) == "http":
            origin, credentials = origin_of(url), basic_credentials(url)
            return Proxy(origin, {"Proxy-Authorization": credentials} if credentials else {})
    raise SourceError(
        f"the proxy in {key}_proxy cannot be used; write it as http://host:port, or add "
        f"{server.host} to no_proxy"
    )


def _exempts(rule: str, server: Origin) -> bool:
    rule = rule.strip().lower()
    with suppress(ValueError):
        network = ipaddress.ip_network(rule.strip("[]"), strict=False)
        return ipaddress.ip_address(server.host) in network
    domain = rule.lstrip("*.")
    names = (server.host, server.authority)
    return rule == "*" or (bool(domain) and any(f".{n}".endswith(f".{domain}") for n in names))
