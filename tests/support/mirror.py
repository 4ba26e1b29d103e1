"""A mirror of the hub on loopback, with the one model org/model."""

import contextlib
import hashlib
import http.server
import json
import threading

from tests.support.processes import HOST

MODEL = "org/model"
_COMMIT = "a" * 40


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        self.server.user_agents.add(self.headers["User-Agent"])
        name, known = self.path.split("/", 5)[-1], self.path.startswith(f"/{MODEL}/")
        data = self.server.files.get(name) if known else None
        self.send_response(self.server.status or (200 if data else 404))
        self.send_header("RateLimit", '"resolvers";r=0;t=0')
        self.send_header("X-Repo-Commit", _COMMIT)
        if not data and self.server.names_errors:
            self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
        self.send_header("ETag", hashlib.sha1(data or b"").hexdigest())
        self.send_header("Content-Length", str(len(data or b"")))
        self.end_headers()
        return data or b""

    def do_GET(self):
        if (
            self.path.startswith(f"/api/models/{MODEL}")
            and self.server.lists_files
            and not self.server.status
        ):
            return self._list_files()
        data = self.do_HEAD()
        if self.path.endswith(".safetensors"):
            self.server.sends_weights.wait()
        return self.wfile.write(data)

    def _list_files(self):
        files = self.server.files
        tree = [{"type": "file", "path": x, "size": len(files[x]), "oid": _COMMIT} for x in files]
        about = {
            "id": MODEL,
            "sha": _COMMIT,
            "siblings": [{"rfilename": x, "size": len(files[x])} for x in files],
        }
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(tree if "/tree/" in self.path else about).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mirror_of(files, home):
    """`files` holds each file's bytes by its name. A process that is given `variables` uses the mirror."""
    with http.server.ThreadingHTTPServer((HOST, 0), _Handler) as server:
        server.files, server.paths, server.names_errors, server.status = files, [], True, None
        server.variables = {"HF_ENDPOINT": f"http://{HOST}:{server.server_port}", "HF_HOME": str(home)}
        server.user_agents, server.sends_weights, server.lists_files = set(), threading.Event(), True
        server.sends_weights.set()
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.sends_weights.set()
            server.shutdown()


def files_in(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
