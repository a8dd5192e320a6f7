"""`helm test`: every replica of the operator is ready, and exactly one of them leads."""

import socket
import sys
import time
import urllib.request

SERVICE, PORT = sys.argv[1], 8080
PATIENCE = 45  # longer than a takeover
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(address, path):
    host = f"[{address}]" if ":" in address else address
    try:
        return DIRECT.open(f"http://{host}:{PORT}{path}", timeout=5).read().decode()
    except urllib.error.HTTPError as error:
        return error.read().decode()


def trouble():
    replicas = {each[4][0] for each in socket.getaddrinfo(SERVICE, PORT)}
    for address in replicas:
        if (answer := get(address, "/readyz").strip()) != "ok":
            return f"{address} is not ready: {answer}"
    leaders = sum("\nfeedline_operator_leader 1" in get(address, "/metrics") for address in replicas)
    return None if leaders == 1 else f"{leaders} of {len(replicas)} replicas lead"


for _ in range(PATIENCE):
    try:
        found = trouble()
    except OSError as error:
        found = f"cannot reach {SERVICE}: {error}"
    if found is None:
        print("every replica is ready, and one leads")
        break
    time.sleep(1)
else:
    sys.exit(found)
