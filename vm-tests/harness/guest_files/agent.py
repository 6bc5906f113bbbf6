"""Runs in the guest, and serves the harness's requests on every virtio-serial port.

A message is one line: an id, a space, and a pickle in base64.
"""

import binascii
import contextlib
import ctypes
import fcntl
import http.client
import os
import pickle
import signal
import ssl
import subprocess
import threading
import time
import traceback
from pathlib import Path

MCL_CURRENT_AND_FUTURE = 3
# Commands must not share the agent's protection, nor spend it.
COMMANDS = "/sys/fs/cgroup/commands"
ENTER = 'echo "$2" >/proc/self/oom_score_adj && echo 0 >"$1/cgroup.procs" || exit 125\n'
snippet_globals = {}


def start(shell, cgroup, oom_score_adj, output):
    script = ENTER + "set --\n" + shell
    return subprocess.Popen(
        ["/bin/sh", "-c", script, "sh", cgroup or COMMANDS, str(oom_score_adj)],
        stdin=subprocess.DEVNULL,
        stdout=output[0],
        stderr=output[1],
        start_new_session=True,
    )


def memory_file():
    descriptor = os.memfd_create("output")
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return os.fdopen(descriptor, "rb")


def run(shell, timeout, cgroup, oom_score_adj):
    # Files, not pipes, so that a process left in the background does not hold up the reply.
    with memory_file() as out, memory_file() as err:
        process = start(shell, cgroup, oom_score_adj, (out, err))
        expired = threading.Event()

        def expire():
            expired.set()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(timeout, expire)
        timer.start()
        process.wait()
        timer.cancel()
        out.seek(0)
        err.seek(0)
        return None if expired.is_set() else process.returncode, out.read(), err.read()


def spawn(shell, cgroup, oom_score_adj):
    process = start(shell, cgroup, oom_score_adj, (subprocess.DEVNULL, subprocess.DEVNULL))
    threading.Thread(target=process.wait).start()
    return process.pid


def read(path):
    return Path(path).read_bytes()


def write(path, data, mode):
    target = Path(path)
    if not path.startswith(("/sys/", "/proc/")):
        target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(data)
    if mode is not None:
        target.chmod(mode)


def exists(path):
    return Path(path).exists()


def request(method, secure, address, path, body, headers, timeout):
    if secure:
        # The peer is on this guest's loopback, with a certificate that the harness made.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        connection = http.client.HTTPSConnection(address, timeout=timeout, context=context)
    else:
        connection = http.client.HTTPConnection(address, timeout=timeout)
    with contextlib.closing(connection):
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()


def python(source, variables):
    scope = {"state": snippet_globals, **variables}
    exec(source, scope)
    return scope.get("result")


OPERATIONS = {f.__name__: f for f in (run, spawn, read, write, exists, request, python)}


def answer(port, lock, line):
    identity, _, payload = line.partition(b" ")
    try:
        operation, arguments = pickle.loads(binascii.a2b_base64(payload))
        reply = pickle.dumps(("ok", OPERATIONS[operation](*arguments)))
    except OSError as error:
        reply = pickle.dumps(("errno", (error.errno, error.strerror or str(error), error.filename)))
    except Exception:
        reply = pickle.dumps(("error", traceback.format_exc()))
    rest = memoryview(b"\n" + identity + b" " + binascii.b2a_base64(reply))
    with lock:
        while rest:
            rest = rest[os.write(port, rest) :]


def serve(device):
    port, lock = os.open(device, os.O_RDWR), threading.Lock()
    with os.fdopen(port, "rb", buffering=65536) as lines:
        while True:
            line = lines.readline()
            if not line:
                time.sleep(0.1)  # the port is not connected yet
            elif line.strip():
                threading.Thread(target=answer, args=(port, lock, line)).start()


def main():
    threading.stack_size(256 * 1024)  # every byte of it is locked
    if ctypes.CDLL(None).mlockall(MCL_CURRENT_AND_FUTURE):
        raise SystemExit("mlockall failed")
    Path(COMMANDS).mkdir(exist_ok=True)
    while len(devices := list(Path("/dev").glob("vport*"))) < int(os.environ["HARNESS_PORTS"]):
        time.sleep(0.05)
    threads = [threading.Thread(target=serve, args=(device,)) for device in devices]
    for thread in threads:
        thread.start()
    threads[0].join()


if __name__ == "__main__":
    main()
