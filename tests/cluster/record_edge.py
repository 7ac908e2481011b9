"""Sits between real edgecore and the gateway, makes some requests, and prints every byte as JSON.

tests/gateway/replay.rs plays the result back. The `record` suite runs this on the host `cp`.
"""

import asyncio
import base64
import json
import ssl
import struct
import sys
import zlib

PKI, GATEWAY = sys.argv[1], "10.77.0.3"
# Both ends fall silent for this long between two steps, so the order of their bytes is certain.
QUIET = 0.7
events = []


def note(sender, data):
    events.append([sender, base64.b64encode(data).decode()])


def context(purpose, identity):
    tls = ssl.create_default_context(purpose)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    tls.load_cert_chain(f"{PKI}/{identity}.crt", f"{PKI}/{identity}.key")
    return tls


async def copy(sender, reader, writer):
    while data := await reader.read(65536):
        note(sender, data)
        writer.write(data)


async def intercept(edge_reader, edge_writer):
    reader, writer = await asyncio.open_connection(GATEWAY, 10004, ssl=context(ssl.Purpose.SERVER_AUTH, "recorded"))
    await asyncio.gather(copy("edge", edge_reader, writer), copy("gateway", reader, edge_writer))


def get(target):
    # With HTTP/1.0 the answer has no chunks, whose sizes would depend on timing.
    return [f"GET {target} HTTP/1.0\r\nHost: edge-a\r\n\r\n".encode()]


def upgrade(method, target, headers):
    return f"{method} {target} HTTP/1.1\r\nHost: edge-a\r\nConnection: Upgrade\r\n{headers}\r\n\r\n".encode()


def spdy_exec(target, stdin):
    frames = [upgrade("POST", target, "Upgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: v4.channel.k8s.io")]
    deflater = zlib.compressobj()
    for stream, kind in ((1, b"error"), (3, b"stdin"), (5, b"stdout")):
        block = struct.pack(">II", 1, 10) + b"streamtype" + struct.pack(">I", len(kind)) + kind
        block = deflater.compress(block) + deflater.flush(zlib.Z_SYNC_FLUSH)
        frames.append(struct.pack(">HHIIIH", 0x8003, 1, 10 + len(block), stream, 0, 0) + block)
    return [*frames, struct.pack(">II", 3, len(stdin)) + stdin]


WEBSOCKET = (
    "Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: cmVjb3JkZWQgY2FsbGVyLg==\r\n"
    "Sec-WebSocket-Protocol: v4.channel.k8s.io"
)
STEPS = {
    "logs": get("/containerLogs/default/seq-300/main"),
    "missing": get("/containerLogs/default/missing/main"),
    "websocket": [upgrade("GET", "/exec/default/seq-300/main?output=1&command=seq&command=200", WEBSOCKET)],
    "spdy": spdy_exec("/exec/default/seq-300/main?input=1&output=1&command=sh", b"expr 6 '*' 7; exit 3\n"),
    "follow": get("/containerLogs/default/seq-300/main?follow=true&tailLines=1"),
}


async def main():
    await asyncio.start_server(intercept, port=10004, ssl=context(ssl.Purpose.CLIENT_AUTH, "apiserver"))
    while len(events) < 2:
        await asyncio.sleep(QUIET)
    # edged needs some seconds after a restart to find its pods again.
    await asyncio.sleep(20)
    for name, messages in STEPS.items():
        note("connect", name.encode())
        tls = context(ssl.Purpose.SERVER_AUTH, "kubelet-client")
        _, writer = await asyncio.open_connection(GATEWAY, 10003, ssl=tls, server_hostname="edge-a")
        for message in messages:
            note("caller", message)
            writer.write(message)
            await asyncio.sleep(QUIET)
        note("close", name.encode())
        writer.transport.abort()
        # Time for the gateway to end a stream that the edge has left open.
        await asyncio.sleep(3 * QUIET)
    print("[\n" + ",\n".join(map(json.dumps, events)) + "\n]", flush=True)


asyncio.new_event_loop().run_until_complete(main())
