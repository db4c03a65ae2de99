"""A Google Cloud Storage emulator on loopback.

Use `with emulated_bucket() as bucket:`, or import the `bucket` fixture into a test module.
"""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path
from unittest import mock

import pytest

NAME = "kjbert-test"

# A process of its own, which ends when its standard input closes, so it never outlives the tests.
# Tests kill and suspend clients in mid-request. The stock server would store the cut upload or
# wait for ever, so this one takes each request in whole, on its own thread, before it acts.
# Like Google's, it also names an object's content encoding in a download, and then ignores ranges.
_SERVER = f"""
import functools, http.server, io, os, sys, threading, urllib.parse
from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler, Router
from gcp_storage_emulator.storage import Storage

turn = threading.Lock()

class Handler(RequestHandler):
    def serve(self):
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        if len(body) == size:
            client, self.rfile, self.wfile = self.wfile, io.BytesIO(body), io.BytesIO()
            with turn:
                if encoding := self.encoding():
                    del self.headers["Range"]
                Router(self).handle(self.command)
            status, rest = self.wfile.getvalue().split(b"\\n", 1)
            header = f"Content-Encoding: {{encoding}}\\r\\n" if encoding else ""
            client.write(status + b"\\n" + header.encode() + rest)
    def encoding(self):
        key = urllib.parse.unquote(self.path.partition("?")[0].partition("/o/")[2])
        stored = storage.objects.get("{NAME}", {{}}).get(key, {{}})
        return self.path.startswith("/download/") and stored.get("contentEncoding")
    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

storage = Storage(use_memory_fs=True)
create_bucket("{NAME}", storage)
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, storage))
server.socket.listen(128)
threading.Thread(target=server.serve_forever).start()
print(server.server_address[1], flush=True)
sys.stdin.read()
os._exit(0)
"""


@dataclasses.dataclass(frozen=True)
class Bucket:
    """`url` is a gs:// folder; `env` is what a subprocess needs on top of its environment."""

    url: str
    env: dict[str, str]

    def put(self, name, data, encoding=None):
        """Store `data` as the object `name` under `url`, without kjbert, and return its URL."""
        url = f"{self.url}/{name}"
        key = urllib.parse.quote(url.removeprefix(f"gs://{NAME}/"), safe="")
        route = f"/upload/storage/v1/b/{NAME}/o?uploadType=media&name={key}"
        self._send("POST", route, data, "application/octet-stream")
        if encoding:
            metadata = json.dumps({"contentEncoding": encoding}).encode()
            self._send("PATCH", f"/storage/v1/b/{NAME}/o/{key}", metadata, "application/json")
        return url

    def _send(self, method, route, data, kind):
        address = self.env["STORAGE_EMULATOR_HOST"] + route
        request = urllib.request.Request(address, data, {"Content-Type": kind}, method=method)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

    def upload(self, source, name):
        """Copy a local file or folder to `name` and return its URL."""
        source = Path(source)
        if source.is_file():
            return self.put(name, source.read_bytes())
        for file in source.rglob("*"):
            if file.is_file():
                self.put(f"{name}/{file.relative_to(source)}", file.read_bytes())
        return f"{self.url}/{name}"


@contextlib.contextmanager
def emulated_bucket():
    """Serve an empty bucket, and point this process's environment at it meanwhile."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", _SERVER], **pipes) as server:
        port = server.stdout.readline().strip()
        if not port:
            raise RuntimeError("gcp-storage-emulator did not start; is it installed?")
        env = {
            "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{int(port)}",
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "true",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        }
        with mock.patch.dict(os.environ, env):
            yield Bucket(f"gs://{NAME}", env)


@pytest.fixture
def bucket():
    """An empty bucket on an emulator of its own."""
    with emulated_bucket() as served:
        yield served
