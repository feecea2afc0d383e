import hashlib
import http.server
import socket
import threading
from pathlib import Path

import pytest

from tests.support import datasets
from utilities.data import download
from utilities.data.download import RemoteFile, remote_files

FILES = datasets.idx_files(datasets.random_splits((28, 28, 1), 10), zipped=True)
COMMAND = "--dataset mnist --n_epochs 1"


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            _, kind, name = self.path.split("/")
            self.send_response(404 if kind == "gone" else 200)
            self.end_headers()
            self.wfile.write(FILES[name] if kind == "good" else b"<html>Log in</html>")

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as instance:
        threading.Thread(target=instance.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{instance.server_port}"
        instance.shutdown()


def use_mirrors(monkeypatch, *mirrors):
    files = [
        RemoteFile(name, hashlib.md5(content).hexdigest(), tuple(f"{m}/{name}" for m in mirrors))
        for name, content in FILES.items()
    ]
    monkeypatch.setattr(download, "remote_files", lambda dataset: files)


def test_the_next_mirror_is_tried_and_the_files_are_kept(cli, monkeypatch, server):
    use_mirrors(monkeypatch, f"{server}/gone", f"{server}/good")
    assert cli.json(COMMAND)["final"]["test"]["n_samples"] == 10
    assert {path.name: path.read_bytes() for path in Path("data/mnist").iterdir()} == FILES


@pytest.mark.parametrize(("kind", "cause"), [("gone", "404"), ("portal", "corrupted")])
def test_a_failed_download_names_the_ways_out(cli, monkeypatch, server, kind, cause):
    use_mirrors(monkeypatch, f"{server}/{kind}")
    message = cli.refusal(COMMAND)
    assert all(part in message for part in (cause, "--data_dir", "--dataset digits"))
    assert not Path("data").exists()


def test_a_silent_host_is_given_up(cli, monkeypatch):
    monkeypatch.setattr(download, "CONNECT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use_mirrors(monkeypatch, f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert "no answer" in cli.refusal(COMMAND)


def test_the_addresses_come_from_torchvision():
    assert [file.name for file in remote_files("cifar100")] == ["cifar-100-python.tar.gz"]
    assert remote_files("cifar10")[0].md5 == "c58f30108f718f92721af3b95e74349a"
    assert {file.name for file in remote_files("fashion_mnist")} == set(FILES)
    assert remote_files("imagenet") == []
