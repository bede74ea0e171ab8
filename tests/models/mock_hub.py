"""A hub of our own on loopback, for the real Hugging Face client."""

import json
import re
from hashlib import sha1, sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

import strata.models.hub
from strata.models import resolve

# Among `Hub.faults`, a connection that is closed with no answer.
DROP = 0


def commit_of(repository):
    return sha1(repository.encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        hub, path = self.server, unquote(self.path).removesuffix("?")
        hub.paths.append(path)
        status, body, commit = 403, b"", ""
        if listing := re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", path):
            name = "@".join(filter(None, listing.groups()))
            if name in hub.repositories:
                siblings = [{"rfilename": file} for file in hub.repositories[name]]
                info = {"id": listing[1], "sha": commit_of(name), "siblings": siblings}
                status, body = 200, json.dumps(info).encode()
        elif download := re.fullmatch(r"/.+/resolve/(\w+)/(.+)", path):
            commit = download[1]
            (files,) = (v for k, v in hub.repositories.items() if commit_of(k) == commit)
            status, body = 200, files[download[2]]
        if faults := hub.faults.get((self.command, "file" if commit else "listing")):
            status, body = faults.pop(0), b""
        if status != DROP:
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", commit)
            self.end_headers()
        return body

    def log_message(self, *_):
        """Keep the tests' output clean."""


class Hub(ThreadingHTTPServer):
    """`repositories` has the files of `owner/repo`, or of `owner/repo@branch`."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.home, self.repositories, self.paths = home, {}, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        # By method, and "listing" or "file": the statuses of the next answers.
        self.faults = {}

    def add_ggufs(self, repository, files):
        self.repositories[repository] = {name: f"GGUF{repository}{name}".encode() for name in files}

    def add_folder(self, repository, folder):
        self.repositories[repository] = {path.name: path.read_bytes() for path in folder.iterdir()}

    def downloads(self):
        return {found[1] for path in self.paths if (found := re.search(r"/resolve/\w+/(.+)", path))}

    @property
    def variables(self):
        """For another process."""
        folders = {"HF_HOME": str(self.home), "HF_HUB_CACHE": str(self.home / "hub")}
        return {"HF_ENDPOINT": self.url} | folders

    def resolve(self, model, *arguments, **options):
        self.paths.clear()
        return resolve(model, self.home / "strata", *arguments, **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "home") as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.home / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(strata.models.hub, "RETRY_WAITS_SECONDS", (0, 0, 0))
        yield server
        server.shutdown()
