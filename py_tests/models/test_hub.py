"""Models by their hub names, through huggingface_hub and a small hub on the loopback interface."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import gguf
import numpy as np
import pytest

from py_tests.support.programs import run
from tools.convert import finish

pytestmark = pytest.mark.whole_program

OPEN_EACH = """
import sys
from opkiln.gguf_file import GgufFile
for name in sys.argv[1:]:
    try:
        file = GgufFile(name)
        print(file.path.name, len(list(file)))
    except (OSError, ValueError) as error:
        print(error)
"""


def serve(folder):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            file = folder / path.removeprefix("/org/repo/resolve/main/")
            if path == "/api/models/org/repo/tree/main":
                names = [str(each.relative_to(folder)) for each in folder.rglob("*.*")]
                entries = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
                body = json.dumps(entries).encode()
            elif path.startswith("/org/repo/resolve/") and file.is_file():
                body = file.read_bytes()
            else:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", "1" * 40)
            self.end_headers()
            return self.command == "GET" and self.wfile.write(body)

        def do_HEAD(self):
            self.do_GET()

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def test_a_hub_name_finds_its_file_and_then_works_offline(tmp_path, monkeypatch):
    (repo := tmp_path / "repo").joinpath("Q8_0").mkdir(parents=True)
    names = ("m-Q4_K_M", "m-UD-Q4_K_M", "mmproj-F16", "m-BF16", "m.f16", "a-Q2_K", "bb-Q2_K")
    for name in (*names, "Q8_0/m-Q8_0"):
        writer = gguf.GGUFWriter(
            repo / f"{name}.gguf", "llama", split_max_tensors=2 * ("/" in name)
        )
        for index in range(3):
            writer.add_tensor(f"w{index}", np.full(8, len(name), np.float32))
        finish(writer)
    server = serve(repo)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def opened(*tags):
        names = (tag if "/" in tag else f"org/repo:{tag}" for tag in tags)
        return run(sys.executable, "-c", OPEN_EACH, *names).stdout.splitlines()

    found = [
        "m-Q4_K_M.gguf 3",
        "m-UD-Q4_K_M.gguf 3",
        "m.f16.gguf 3",
        "m-Q8_0-00001-of-00002.gguf 3",
    ]
    tags = ("q4_k_m", "UD-Q4_K_M", "F16", "Q8_0")
    with server:
        *files, absent, several, unknown, local = opened(
            *tags, "Q5_0", "Q2_K", "org/no:Q8_0", "a/b.gguf"
        )
        server.shutdown()
    assert files == found
    assert absent.startswith("org/repo has no file for Q5_0; it has Q8_0/m-Q8_0.gguf, a-Q2_K.gguf")
    assert several == "org/repo has several files for Q2_K; name one of a-Q2_K.gguf, bb-Q2_K.gguf"
    assert unknown.startswith("cannot fetch org/no:Q8_0: ")
    assert "No such file" in local
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert opened(*tags) == found
