"""The part of the Hugging Face Hub's API that an upload needs, on loopback. Every file travels in the commit."""

import base64
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

TOKEN = "hf_for_the_test"


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Authorization") == f"Bearer {TOKEN}":
            status, answer = self.answer(urlsplit(self.path).path.split("/")[2:], body)
        else:
            status, answer = 401, {"error": "Invalid credentials"}
        text = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_POST = do_GET

    def answer(self, path, body):
        repositories, url = self.server.repositories, f"http://127.0.0.1:{self.server.server_port}"
        if path == ["validate-yaml"]:
            return 200, {}
        if path == ["repos", "create"]:
            given = json.loads(body)
            name = f"{given.get('organization') or 'me'}/{given['name']}"
            status = 409 if name in repositories else 200
            repositories.setdefault(name, Repository(given.get("private") or given.get("visibility") == "private"))
            return status, {"url": f"{url}/{name}"}
        name, action = "/".join(path[1:3]), path[3:4]
        repository = repositories[name]
        if action == ["tree"]:
            return 200, [{"type": "file", "path": each, "size": 1, "oid": "0"} for each in repository.files]
        if action == ["preupload"]:
            files = json.loads(body)["files"]
            return 200, {"files": [{**each, "uploadMode": "regular", "shouldIgnore": False} for each in files]}
        if action == ["commit"]:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    repository.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del repository.files[line["value"]["path"]]
            repository.commits += 1
            return 200, {"commitUrl": f"{url}/{name}/commit/0", "commitOid": "0"}
        return 200, {"id": name, "private": repository.private}

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    """Yield the endpoint, and the repositories by their names."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.repositories
        finally:
            server.shutdown()
