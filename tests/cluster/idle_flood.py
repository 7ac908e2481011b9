"""Opens 2,500 idle connections to each port, and then 200 a second for a minute: idle_flood.py HOST PORT..."""

import collections
import resource
import socket
import sys
import time

host, ports = sys.argv[1], [int(port) for port in sys.argv[2:]]
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
held = collections.deque(maxlen=4000 * len(ports))


def connect(count):
    for port in ports * count:
        held.append(socket.socket())
        held[-1].setblocking(False)
        held[-1].connect_ex((host, port))


connect(2500)
print("flooding", flush=True)
for _ in range(600):
    connect(20)
    time.sleep(0.1)
