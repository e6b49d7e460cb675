"""vLLM's --nnodes: no node boots until all have met at the head's port, and each ends when it loses another."""

import os
import select
import socket
import threading
import time

_LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer"


def meet(flags):
    """Return this node's connections to the others."""
    nodes, port = int(flags.get("--nnodes", 1)), int(flags.get("--master-port", 29501))
    if nodes == 1:
        return []
    if flags.get("--node-rank") == "0":
        with socket.create_server(("", port)) as listener:
            peers = []
            while len(peers) < nodes - 1:
                peer = listener.accept()[0]
                if peer.recv(1):  # sparkrun connects too, to see that the port is open
                    peers.append(peer)
            return peers
    while True:
        try:
            head = socket.create_connection((flags.get("--master-addr"), port))
        except OSError:
            time.sleep(0.2)
        else:
            head.sendall(b".")
            return [head]


def depend_on(peers, *, is_headless):
    """A headless node does nothing else."""

    def watch():
        select.select(peers, [], [])
        print(_LOST, flush=True)
        os._exit(1)

    if is_headless:
        watch()
    elif peers:
        threading.Thread(target=watch, daemon=True).start()
