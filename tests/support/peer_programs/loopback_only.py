"""Run a command in a new network namespace, once its one interface, loopback, is up.

unshare --map-root-user --net python loopback_only.py COMMAND...
"""

import fcntl
import os
import socket
import struct
import sys

_SET_FLAGS = 0x8914
_UP = 1

assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
with socket.socket() as control:
    fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
os.execv(sys.argv[1], sys.argv[1:])
