"""The recorder's two addresses, and what the owner is told about them."""

from __future__ import annotations

import ipaddress
import socket

from yarl import URL

from autotune.errors import InputError
from autotune.secrets import hide_password


def upstream(url: str) -> URL:
    """Return the server's address without /v1."""
    address = _parsed(url)
    if address.scheme not in ("http", "https") or not address.host:
        raise InputError(f"{hide_password(url)!r} is not a server's address. Write it like http://localhost:8000.")
    if address.user or address.password or address.query:
        raise InputError("The server's address holds a password or a query. Leave it out: your client's own passes on.")
    return address.with_path(address.path.rstrip("/").removesuffix("/v1"))


def listener(listen: str, port: int, server: URL) -> socket.socket:
    """Open the socket for clients. `listen` is a host, with or without a port."""
    is_bare_ipv6 = listen.count(":") > 1 and "[" not in listen and "/" not in listen
    address = _parsed(f"[{listen.strip()}]" if is_bare_ipv6 else listen)
    if not address.host or address.host.isdigit():
        raise InputError(f"--listen {listen!r} is not an address. Write it like 0.0.0.0, and give a port with --port.")
    if port and address.explicit_port not in (None, port):
        raise InputError(f"--listen {listen} and --port {port} name two ports. Leave one out.")
    host, port = address.host, address.explicit_port or port
    here = ("127.0.0.1", "localhost", "0.0.0.0", "::1", "::")
    if server.port == port and (server.host == host or (server.host in here and host in here)):
        raise InputError(f"--port {port} is the server's own port. Choose another, or leave it out.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        where = f"Port {port} of {host}" if port else f"--listen {host}"
        raise InputError(
            f"{where} cannot be used: {str(error.strerror).partition(' (')[0]}. "
            "Choose another with --port, or another of this machine's addresses with --listen."
        ) from None


def url_of(listener: socket.socket, host: str | None = None) -> str:
    bound, port = listener.getsockname()[:2]
    return str(URL.build(scheme="http", host=host or bound, port=port))


def exposure(listener: socket.socket, server: URL) -> str | None:
    """Say who can now reach the server, unless that is only this machine."""
    bound = _bound(listener)
    if bound.is_loopback:
        return None
    who = "any network that this machine is on" if bound.is_unspecified else f"a network that reaches {bound}"
    return (
        f"Warning: anyone on {who} can now use {server} through this port, and add to the recording. "
        "The recorder asks for no key of its own, and does not encrypt."
    )


def client_advice(listener: socket.socket) -> str:
    """Say what to set in each client."""
    everywhere = _bound(listener).is_unspecified
    url = url_of(listener, socket.gethostname() if everywhere else None)
    lines = [
        f"Give your client OPENAI_BASE_URL={url}/v1 or ANTHROPIC_BASE_URL={url}",
        "A client's own settings win over these variables:",
        f'  Codex        in ~/.codex/config.toml, under your [model_providers.NAME]: base_url = "{url}/v1"',
        f'  Claude Code  in ~/.claude/settings.json: "env": {{"ANTHROPIC_BASE_URL": "{url}"}}',
    ]
    if everywhere:
        lines.append(
            f"  A container  such as Open WebUI's: {url_of(listener, 'host.docker.internal')}/v1, "
            "if it runs with --add-host=host.docker.internal:host-gateway"
        )
    return "\n".join(lines)


def silence_advice(listener: socket.socket) -> str:
    """Say why no request may have come."""
    advice = "Nothing has arrived after a minute. Check the client's own settings, as above, and restart it."
    if _bound(listener).is_loopback:
        return f"{advice} A client on another machine or in a container needs --listen 0.0.0.0."
    return f"{advice} A firewall may also block port {listener.getsockname()[1]}."


def _bound(listener: socket.socket) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    return ipaddress.ip_address(listener.getsockname()[0])


def _parsed(url: str) -> URL:
    try:
        return URL(url.strip() if "://" in url else f"http://{url.strip()}")
    except ValueError:
        return URL()
