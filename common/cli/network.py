"""Finds this node's address and interface towards the master.

Left alone, torch takes what the host's name resolves to, which on many machines is a loopback address.
"""

import ipaddress
import socket
import sys
from contextlib import suppress

import psutil

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def own_address(master: str) -> str | None:
    """None where that can't be told: the master's name may not resolve yet, or to loopback on itself."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((master, 9))  # This picks a route, and sends nothing.
        address: str = probe.getsockname()[0]
        if not ipaddress.ip_address(address).is_loopback or master.startswith(("127.", "localhost")):
            return address
    return None


def interface_variables(chosen: str | None, master: str | None) -> dict[str, str]:
    """For a job on one machine, `master` is None. NCCL is better than we are at finding its own network."""
    if chosen:
        return {"GLOO_SOCKET_IFNAME": chosen, "NCCL_SOCKET_IFNAME": chosen}
    if master is None:
        return {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    found = interface_towards(master)
    return {"GLOO_SOCKET_IFNAME": found} if found else {}


def interface_towards(host: str) -> str | None:
    address, known = own_address(host), psutil.net_if_addrs()
    return next((name for name in known if any(each.address == address for each in known[name])), None)
