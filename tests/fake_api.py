"""A small API server on loopback, whose answers each test scripts."""

import json
import queue
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def pod_object(name, memory="64Mi", version="1", **metadata):
    return {
        "metadata": {"name": name, "uid": f"uid-{name}", "resourceVersion": version, **metadata},
        "spec": {"containers": [{"name": "app", "resources": {"requests": {"memory": memory}}}]},
    }


def write_kubeconfig(path, server, user=None, **cluster):
    config = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": server, **cluster}}],
        "users": [{"name": "u", "user": user or {}}],
    }
    path.write_text(json.dumps(config))
    return str(path)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        certificate = self.server.tls and self.connection.getpeercert()
        request = SimpleNamespace(
            method=self.command,
            path=url.path,
            query=dict(parse_qsl(url.query)),
            body=json.loads(body or "null"),
            token=self.headers.get("Authorization", "").removeprefix("Bearer "),
            proxy_login=self.headers.get("Proxy-Authorization"),
            subject=certificate and certificate["subject"][-1][0][1],
        )
        changes = self.server.changes
        self.server.requests.append(request)
        if answer := self.server.answer(request):
            self.reply(*answer)
        elif "watch" in request.query:
            self.reply(200, None)
            with suppress(OSError):
                while change := changes.get():
                    self.wfile.write(json.dumps(change, ensure_ascii=False).encode() + b"\n")
        elif url.path == "/api/v1/pods":
            self.reply(200, {"metadata": {"resourceVersion": "1"}, "items": self.server.pods})
        else:
            self.reply(201 if "/events" in url.path else 404, {})

    do_POST = do_PATCH = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        if body is not None:
            self.wfile.write(json.dumps(body).encode())


class FakeApi(ThreadingHTTPServer):
    def __init__(self, tls, port):
        super().__init__(("127.0.0.1", port), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.tls = tls
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.pods = []
        self.requests = []
        self.changes = queue.Queue()
        self.answer = lambda request: None  # Or (status, body[, headers]).

    def send(self, kind, obj):
        self.changes.put({"type": kind, "object": obj})

    def end_watch(self):
        ended, self.changes = self.changes, queue.Queue()
        ended.put(None)

    def watches(self):
        return [request for request in self.requests if "watch" in request.query]


@contextmanager
def fake_api(tls=None, port=0, poll_seconds=0.01):
    with FakeApi(tls, port) as server:
        threading.Thread(target=server.serve_forever, args=[poll_seconds], daemon=True).start()
        try:
            yield server
        finally:
            server.end_watch()
            server.shutdown()
