"""A script that makes a network namespace with only a loopback interface, and a mount namespace beside it.

Its argument is a file to serve as /etc/hosts in there. Its input is a socket, on which it answers each byte
with a new TCP socket of that network. It ends when that closes, or says on it why it cannot start.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")


def enter(hosts):
    user, group = os.geteuid(), os.getegid()
    call("unshare", CLONE_NEWNET | CLONE_NEWNS | (CLONE_NEWUSER if user else 0))
    if user:
        files = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in files.items():
            Path("/proc/self", name).write_text(text)
    # First, so that the next mount does not show outside.
    call("mount", None, b"/", None, ctypes.c_ulong(MS_REC | MS_PRIVATE), None)
    call("mount", hosts.encode(), b"/etc/hosts", None, ctypes.c_ulong(MS_BIND), None)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


if __name__ == "__main__":
    control = socket.socket(fileno=0)
    try:
        enter(sys.argv[1])
    except (OSError, AttributeError) as error:
        control.sendall(str(error).encode())
        sys.exit(1)
    control.sendall(b"ready")
    while control.recv(1):
        with socket.socket() as made:
            socket.send_fds(control, [b"."], [made.fileno()])
