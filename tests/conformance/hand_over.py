"""The suite's client command: `hand_over.py PORT URL`. It passes its scenario to the test, and waits."""

import json
import os
import socket
import sys

scenario = {
    "name": os.environ["MCP_CONFORMANCE_SCENARIO"],
    "url": sys.argv[2],
    "context": json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}")),
}
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as test:
    test.sendall(json.dumps(scenario).encode())
    test.shutdown(socket.SHUT_WR)
    test.recv(1)
