"""Hosts in network namespaces of their own, joined by links with delay. It needs root.

Call it from a process that has its own namespace too. This kernel need not have `netem`: each host
has a TUN device, and a thread carries packets between those after the delay.
"""

import fcntl
import os
import select
import struct
import subprocess
import threading
import time
from collections import deque
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from tests.rigs.processes import wait_until

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_MTU = 65000  # Large, since Python carries each packet.


class Host(NamedTuple):
    address: str
    prefix: tuple[str, ...] = ()
    """Put this before a command, to run it on that host."""


@contextmanager
def delayed_hosts(count: int, delay: float):
    """Gives this process's own host, and then `count` others. `delay` is for each direction."""
    with ExitStack() as held:
        hosts, devices = [], {}
        for number in range(1, count + 2):
            name, prefix = f"link{number}", ()
            devices[number] = fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
            held.callback(os.close, fd)
            fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
            if hosts:
                pid = _new_namespace(held)
                subprocess.run(["ip", "link", "set", name, "netns", str(pid)], check=True)
                prefix = ("nsenter", "--target", str(pid), "--net")
            hosts.append(host := Host(f"10.77.0.{number}", prefix))
            script = f"""
                link set lo up
                link set {name} up mtu {_MTU} txqueuelen 10000
                address add {host.address}/32 dev {name}
                route add 10.77.0.0/24 dev {name} congctl cubic"""
            subprocess.run([*prefix, "ip", "-batch", "-"], input=script, text=True, check=True)
        stop = threading.Event()
        (router := threading.Thread(target=_route, args=(devices, delay, stop))).start()
        held.callback(router.join)
        held.callback(stop.set)
        yield hosts


def _new_namespace(held: ExitStack) -> int:
    # It ends when its input does, so it cannot outlive this process.
    holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
    held.enter_context(holder)
    ours = os.readlink("/proc/self/ns/net")
    wait_until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != ours)
    return holder.pid


def _route(devices: dict[int, int], delay: float, stop: threading.Event) -> None:
    waiting = deque()
    while not stop.is_set():
        pause = max(0, waiting[0][0] - time.monotonic()) if waiting else 0.1
        for fd in select.select(devices.values(), [], [], pause)[0]:
            with suppress(BlockingIOError):
                for _ in range(16):
                    packet = os.read(fd, _MTU)
                    if packet[0] >> 4 == 4 and packet[19] in devices:  # IPv4, by its last byte.
                        waiting.append((time.monotonic() + delay, devices[packet[19]], packet))
        while waiting and waiting[0][0] <= time.monotonic():
            os.write(*waiting.popleft()[1:])
