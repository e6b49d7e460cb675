"""The protocols in which clients ask for a reply. Each can be converted to Chat Completions, and read as it."""

from __future__ import annotations

from autotune.traffic.protocols.base import Json, Protocol, Reader
from autotune.traffic.protocols.chat import CHAT
from autotune.traffic.protocols.messages import MESSAGES
from autotune.traffic.protocols.responses import RESPONSES

__all__ = ["CHAT", "MESSAGES", "PROTOCOLS", "RESPONSES", "Json", "Protocol", "Reader", "at_path"]

PROTOCOLS = {protocol.name: protocol for protocol in (CHAT, RESPONSES, MESSAGES)}


def at_path(path: str) -> Protocol | None:
    """Return the protocol of an endpoint, under whatever prefix a server or a gateway offers it."""
    for protocol in PROTOCOLS.values():
        if path.rstrip("/").endswith(protocol.path.removeprefix("/v1")):
            return protocol
    return None
