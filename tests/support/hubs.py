"""A server on loopback that speaks as the three hubs do, as far as their libraries need."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

NAME = "acme/tiny"


class Hubs(ThreadingHTTPServer):
    """Serves NAME. `revisions` has a folder for each, and for None the default one."""

    def __init__(self, revisions):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions, self.requests = revisions, []
        #: A pattern of requests -> the status that they get, or "cut" for half of the answer.
        self.faults = {}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self, home):
        """Sends each library here, and nowhere else."""
        url = f"http://127.0.0.1:{self.server_port}"
        return {
            **dict.fromkeys(("HF_ENDPOINT", "MODELSCOPE_ENDPOINT"), url),
            **dict.fromkeys(("STUDIO_GIT_HOST", "STUDIO_MODEL_API_URL_PREFIX"), url),
            **{name: str(home / name) for name in _HOMES},
            **dict.fromkeys(("MODELSCOPE_API_MAX_RETRIES", "MODELSCOPE_DOWNLOAD_MAX_RETRIES"), "1"),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }


_HOMES = ("HOME", "HF_HOME", "HF_HUB_CACHE", "MODELSCOPE_CACHE", "AISTUDIO_CACHE_HOME")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        fault = next((f for p, f in self.server.faults.items() if re.search(p, self.path)), None)
        try:
            status, (body, headers) = 200, self._answer()
        except (KeyError, FileNotFoundError):
            status, body, headers = 404, {"message": "not found"}, {}
        if isinstance(fault, int):
            status, body, headers = fault, {"message": "no"}, {}
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _answer(self):
        url = urlparse(self.path)
        path, query = unquote(url.path), {k: v[0] for k, v in parse_qs(url.query).items()}
        if found := re.fullmatch(f"/api/models/{NAME}(?:/revision/(.+))?", path):
            folder = self._folder(found[1])
            files = [{"rfilename": file.name} for file in folder.iterdir()]
            return {"id": NAME, "sha": _commit(folder), "siblings": files}, {}
        if found := re.fullmatch(f"/{NAME}/resolve/([^/]+)/(.+)", path):
            folder = self._folder(found[1])
            content = (folder / found[2]).read_bytes()
            return content, {"X-Repo-Commit": _commit(folder), "ETag": _digest(content)}
        if path == f"/api/v1/models/{NAME}/repo/files":
            contents = {f.name: f.read_bytes() for f in self._folder(query["Revision"]).iterdir()}
            files = [
                {"Path": name, "Type": "blob", "Size": len(content), "Sha256": _digest(content)}
                for name, content in contents.items()
            ]
            return {"Code": 200, "Success": True, "Data": {"Files": files}}, {}
        if path == f"/api/v1/models/{NAME}/repo":
            return (self._folder(query["Revision"]) / query["FilePath"]).read_bytes(), {}
        if path.endswith("/checkPermit"):
            return {"errorCode": 12002 * (query["repoId"] != NAME), "errorMsg": "", "logId": ""}, {}
        if found := re.fullmatch(f"/api/v1/repos/{NAME}/(contents|media)/(.+)", path):
            folder = self._folder(query.get("ref"))
            content = (folder / found[2]).read_bytes()
            facts = {"sha": _digest(content), "last_commit_sha": _commit(folder)}
            return content if found[1] == "media" else facts, {}
        raise KeyError(path)

    def _folder(self, revision):
        folders = self.server.revisions
        folders = folders | {_commit(folder): folder for folder in folders.values()}
        return folders[None if revision in ("main", "master") else revision]


def _digest(content):
    return hashlib.sha256(content).hexdigest()


def _commit(folder):
    return _digest(bytes(folder))[:40]
