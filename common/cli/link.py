"""A rank's line to its supervisor: one connection, with a JSON value to a line.

The rank sends {"key", "rank"} first, then {} now and then, and last {"status", "message"}. The supervisor
sends anything to ask for a stop. Either side learns of the other's death when the connection closes.
"""

import json
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from common.runtime import launched, stopping

VARIABLE = "SAMESTEP_SUPERVISOR"
"""The supervisor's port and key."""

_supervisor = os.environ.pop(VARIABLE, None)  # Not for whatever this rank may start.
_connection: socket.socket | None = None
_sending = threading.Lock()


def is_supervised() -> bool:
    return _supervisor is not None


def follow(on_loss: Callable[[], object]) -> None:
    """Takes the supervisor's stop requests from now on. A rank does not outlive its supervisor."""
    global _connection
    if _supervisor is None or _connection:
        return
    port, key = _supervisor.split(":")
    # Only Horovod starts ranks on other hosts.
    host = os.environ.get("HOROVOD_GLOO_RENDEZVOUS_ADDR", "127.0.0.1")
    _connection = socket.create_connection((host, int(port)), timeout=60)
    _connection.settimeout(1)
    # A loader worker's copy would hide this rank's death.
    os.register_at_fork(after_in_child=_connection.close)
    _send({"key": key, "rank": launched.rank()})
    threading.Thread(target=_listen, args=[_connection, on_loss], daemon=True).start()


def _listen(connection: socket.socket, on_loss: Callable[[], object]) -> None:
    with suppress(ConnectionError):
        while True:
            try:
                if not connection.recv(64):
                    break
                stopping.request()
            except TimeoutError:
                _send({})
    on_loss()


def tell(status: int, message: str) -> bool:
    """False if there is no supervisor to tell."""
    with suppress(OSError):
        follow(lambda: None)
    if _connection:
        _send({"status": status, "message": message})
    return _connection is not None


def _send(value: Any) -> None:
    assert _connection
    with _sending, suppress(OSError):
        _connection.sendall(json.dumps(value).encode() + b"\n")
