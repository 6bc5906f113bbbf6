"""Serves a quick node's pods in the guest, so that memqos is measured with its API client and TLS.

A real kubelet cannot run 1,100 pods under emulation.
"""

import json
import os
import ssl
import sys
import time
from pathlib import Path

from fake_api import fake_api

POLL_SECONDS = 0.2
BOOKMARK_SECONDS = 60
# A Deployment's pod is mostly fields that memqos has no use for, about 6 kB of them.
BALLAST = [{"fieldsV1": {f"f:field-{n}": {".": {}, "f:name": {}} for n in range(150)}}]


def read_pods(path, version):
    pods = json.loads(path.read_text())["items"]
    for pod in pods:
        pod["metadata"] |= {"managedFields": BALLAST, "resourceVersion": str(version)}
    return {pod["metadata"]["uid"]: pod for pod in pods}


def answer(server, node, request):
    if request.path.startswith("/api/v1/nodes/"):
        return 200, node
    if request.path == "/api/v1/pods" and "watch" not in request.query:
        server.end_watch()  # It was that of an earlier daemon.
    return None


def follow(server, path):
    known, seen, marked_at = {}, None, time.monotonic()
    while True:
        if (version := path.stat().st_mtime_ns) != seen:
            pods = read_pods(path, version)
            server.pods = list(pods.values())
            for uid in known.keys() - pods.keys():
                server.send("DELETED", known[uid])
            for uid in pods.keys() - known.keys():
                server.send("ADDED", pods[uid])
            known, seen = pods, version
        if time.monotonic() - marked_at > BOOKMARK_SECONDS:
            server.send("BOOKMARK", {"metadata": {"resourceVersion": str(version)}})
            marked_at = time.monotonic()
        time.sleep(POLL_SECONDS)


def main(pods_file, pki, version):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(f"{pki}/server.crt", f"{pki}/server.key")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    status = {"nodeInfo": {"kubeletVersion": version}, "capacity": {"memory": str(memory)}}
    with fake_api(tls, port=6443, poll_seconds=60) as server:
        server.answer = lambda request: answer(server, {"metadata": {}, "status": status}, request)
        follow(server, Path(pods_file))


if __name__ == "__main__":
    main(*sys.argv[1:])
