"""The only way into an untrusted container. Runs as a script, in a network that holds nothing but loopback.

It is handed a socket that listens on the host's loopback, and joins each connection to the server's port.
"""

from __future__ import annotations

import socket
import sys
import threading
from contextlib import suppress


def relay(door_path: str, port: int) -> None:
    with socket.socket(socket.AF_UNIX) as door:
        door.bind(door_path)
        door.listen()
        with door.accept()[0] as agent:
            listener = socket.socket(fileno=socket.recv_fds(agent, 1, 1)[1][0])
            agent.sendall(b".")
    while True:
        threading.Thread(target=_join, args=(listener.accept()[0], port), daemon=True).start()


def _join(client: socket.socket, port: int) -> None:
    with suppress(OSError), client, socket.create_connection(("127.0.0.1", port)) as server:
        requests = threading.Thread(target=_copy, args=(client, server), daemon=True)
        requests.start()
        _copy(server, client)
        requests.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    relay(sys.argv[1], int(sys.argv[2]))
