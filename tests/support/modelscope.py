"""ModelScope on loopback, with the routes and answers that the source of modelscope-hub 0.5 expects."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import parse_qsl, urlsplit

from tests.support.processes import HOST
from tutti.rpc import free_port

_LISTING_LIMIT = 3000


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url, hub = urlsplit(self.path), self.server.hub
        query = dict(parse_qsl(url.query))
        hub.requests.append((self.server is hub, self.path, self.headers))
        match = re.fullmatch(r"/api/v1/models/([^/]+/[^/]+)/repo(/files)?", url.path)
        files = hub.models.get(match[1]) if match and query.get("Revision") == "master" else None
        if self.server is not hub:
            return self._send_file(files[query["FilePath"]])
        if hub.token and self.headers["Cookie"] != f"m_session_id={hub.token}":
            return self._refuse(403)
        if hub.status or files is None:
            return self._refuse(hub.status or 404)
        if match[2]:
            return self._list(files, query.get("Root", ""), query["Recursive"] == "True")
        if query["FilePath"] not in files:
            return self._refuse(404)
        return self._send(302, b"", Location=f"http://{HOST}:{hub.storage.server_port}{self.path}")

    def _list(self, files, root, is_recursive):
        prefix, entries = root and f"{root}/", {}
        for path in (path for path in sorted(files) if path.startswith(prefix)):
            name, is_deeper, _ = path.removeprefix(prefix).partition("/")
            if is_deeper:
                entries[prefix + name] = {"Type": "tree", "Size": 0, "Sha256": ""}
            if is_recursive or not is_deeper:
                digest = hashlib.sha256(files[path]).hexdigest()
                entries[path] = {"Type": "blob", "Size": len(files[path]), "Sha256": digest}
        if not entries:
            return self._refuse(404)
        listed = [{"Path": path, "Name": path.rpartition("/")[2]} | x for path, x in entries.items()]
        answer = {"Code": 200, "Success": True, "Data": {"Files": listed[:_LISTING_LIMIT]}}
        return self._send(200, json.dumps(answer).encode())

    def _send_file(self, data):
        hub = self.server.hub
        fault = hub.faults.pop(0) if hub.faults else None
        wanted = fault != "no range" and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        start, end = (int(wanted[1]), int(wanted[2] or len(data))) if wanted else (0, len(data))
        part = data[::-1] if fault == "garbled" else data[start : end + 1]
        part = part[: len(part) // 2] if fault == "short" else part
        headers = {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"} if wanted else {}
        self._send(206 if wanted else 200, part, len(part) // 2 if fault == "cut" else None, **headers)

    def _refuse(self, status):
        self._send(status, json.dumps({"Code": status, "Success": False, "Message": "refused"}).encode())

    def _send(self, status, body, cut_at=None, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body[:cut_at])

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def modelscope_with(models, home):
    """`models` holds each model's files. Downloads are redirected to a second server, as they are there.

    `requests` has, for each: whether it came to the hub itself, its path, and its headers. Each of `faults`
    spoils one download. With `variables`, Hugging Face's hub is a closed port and its cache is empty.
    """
    with contextlib.ExitStack() as stack:
        hub, storage = (
            stack.enter_context(http.server.ThreadingHTTPServer((HOST, 0), _Handler)) for _ in "ab"
        )
        hub.models, hub.storage, hub.requests, hub.faults, hub.token, hub.status = (
            models,
            storage,
            [],
            [],
            "",
            None,
        )
        hub.variables = {
            "TUTTI_USE_MODELSCOPE": "true",
            "MODELSCOPE_ENDPOINT": f"http://{HOST}:{hub.server_port}",
            "MODELSCOPE_CACHE": str(home / "modelscope"),
            "HF_ENDPOINT": f"http://{HOST}:{free_port(HOST)}",
            "HF_HOME": str(home / "huggingface"),
        }
        for server in (hub, storage):
            server.hub = hub
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
        yield hub
