import functools
import gzip
import hashlib
import http.server
import struct
import threading

import pytest
from support import pixels
from torchvision import datasets
from typer.testing import CliRunner

from stoker.cli import demo_data
from stoker.cli.main import app


@pytest.fixture
def archives(tmp_path, monkeypatch):
    """A small Fashion-MNIST in its real file format. Nothing is installed, and no mirror has it."""
    folder = tmp_path / "archives"
    folder.mkdir()
    images = struct.pack(">4i", 0x803, 1000, 28, 28) + pixels(1000, 28, 28).tobytes()
    labels = struct.pack(">2i", 0x801, 1000) + (pixels(1000) % 10).tobytes()
    resources = []
    for name, _ in datasets.FashionMNIST.resources:
        content = gzip.compress(images if "images" in name else labels)
        (folder / name).write_bytes(content)
        resources.append((name, hashlib.md5(content).hexdigest()))
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(demo_data, "INSTALLED", tmp_path / "absent")
    monkeypatch.setattr(datasets.FashionMNIST, "resources", resources)
    monkeypatch.setattr(datasets.FashionMNIST, "mirrors", [])
    return folder


def demo():
    result = CliRunner().invoke(app, ["demo", "--epochs", "1"])
    assert result.exit_code == 0, result.output
    assert "losses are identical" in result.output
    return " ".join(result.output.split())


def test_with_the_data_installed(archives, monkeypatch):
    monkeypatch.setattr(demo_data, "INSTALLED", archives)
    assert "Data: Fashion-MNIST" in demo()


def test_with_a_download(archives, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archives)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            datasets.FashionMNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"]
        )
        threading.Thread(target=server.serve_forever).start()
        try:
            assert "Data: Fashion-MNIST" in demo()
        finally:
            server.shutdown()


def test_without_the_data(archives):
    assert "Data: generated images" in demo()
