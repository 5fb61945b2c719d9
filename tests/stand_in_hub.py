"""Folders served as Hugging Face data set repositories, on loopback.

with serve({"owner/name": folder}) as hub:
    ...  # this process and its children now reach `hub` in place of the real one
hub.downloaded  # "owner/name/path" of each file that was fetched
"""

import hashlib
import json
import math
import re
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

import pytest
from huggingface_hub import constants

PAGE = 50  # entries in a page of a listing; the real hub gives 1,000
ROUTE = re.compile(r"/(api/datasets|datasets|storage)/([^/]+/[^/]+)(?:/(tree|resolve)/main)?/?(.*)")


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, repos):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos, self.url = repos, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.listed, self.downloaded = [], [], []
        self.status = None  # set it, and every request gets this error
        self.limit = math.inf  # after so many requests, a client is told to come back in five minutes
        self.midway = lambda path: None  # called when half of a file has been sent

    def handle_error(self, request, client_address):
        """Tests kill clients in the middle of a reply."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append(f"{self.command} {unquote(self.path)}")
        route = ROUTE.fullmatch(unquote(url.path))
        if len(hub.requests) > hub.limit:
            return self.reply(429, headers={"RateLimit": '"resolvers";r=0;t=300'})
        if hub.status or not route:
            return self.reply(hub.status or 404)
        area, repo, verb, path = route.groups()
        if repo not in hub.repos:
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        top = hub.repos[repo]
        if not (top / path).exists():
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        if verb == "tree":
            hub.listed.append(f"{repo}/{path}")
            return self.listing(top, path, url)
        if area == "api/datasets":
            return self.reply(200, json.dumps({"id": repo}).encode())
        content = (top / path).read_bytes()
        if verb == "resolve":  # as for any large file: its facts, and a redirect to where it is stored
            facts = {"X-Linked-Etag": hashlib.sha256(content).hexdigest(), "X-Linked-Size": len(content)}
            storage = f"http://localhost:{hub.server_port}/storage/{repo}/{quote(path)}"
            return self.reply(302, headers=facts | {"X-Repo-Commit": "c" * 40, "Location": storage})
        if self.command == "GET":
            hub.downloaded.append(f"{repo}/{path}")
        self.reply(200, content, midway=lambda: hub.midway(path))

    do_HEAD = do_GET

    def listing(self, top, path, url):
        query = dict(parse_qsl(url.query))
        found = sorted((top / path).glob("**/*" if query.get("recursive", "").lower() == "true" else "*"))
        start = int(query.get("cursor", 0))
        entries = [
            {"type": "directory", "size": 0} if entry.is_dir() else {"type": "file", "size": entry.stat().st_size}
            for entry in found[start : start + PAGE]
        ]
        for entry, file in zip(entries, found[start:], strict=False):
            entry.update(path=file.relative_to(top).as_posix(), oid="0" * 40)
        following = f"{self.server.url}{url.path}?{urlencode(query | {'cursor': start + PAGE})}"
        link = {"Link": f'<{following}>; rel="next"'} if found[start + PAGE :] else {}
        self.reply(200, json.dumps(entries).encode(), link)

    def reply(self, status, body=b"", headers=(), midway=lambda: None):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            midway()
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass


@contextmanager
def serve(repos):
    with Hub(repos) as hub, tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": home, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1,localhost"}
        for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}).items():
            patch.setenv(name, value)
        # This process read its environment when the library was imported.
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)  # as those set it who want none
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
