"""Does one thing to the pod `web` with Kubernetes' Python client, and prints what came back."""

import sys
import time

from kubernetes import client, config
from kubernetes.stream import portforward, stream

config.load_kube_config()
api = client.CoreV1Api()
WEB = {"name": "web", "namespace": "default"}


def echo(connect, **options):
    socket = stream(connect, **WEB, stdin=True, stdout=True, _preload_content=False, **options)
    # The runtime joins stdin before stdout, so an immediate echo could be missed.
    time.sleep(0.5)
    socket.write_stdin("typed in Python\n")
    return socket.readline_stdout(timeout=10)


def page():
    socket = portforward(api.connect_get_namespaced_pod_portforward, **WEB, ports="8080").socket(8080)
    socket.sendall(b"GET / HTTP/1.0\r\n\r\n")
    return b"".join(iter(lambda: socket.recv(4096), b"")).decode()


ACTIONS = {
    "logs": lambda: api.read_namespaced_pod_log(**WEB),
    "exec": lambda: echo(api.connect_get_namespaced_pod_exec, command=["cat"]),
    "attach": lambda: echo(api.connect_get_namespaced_pod_attach),
    "port-forward": page,
}
print(ACTIONS[sys.argv[1]]())
