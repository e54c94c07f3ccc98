import functools
import http.server
import threading
from types import SimpleNamespace

import pytest
import torch

import stereosr_models as sm
from benchmarks.case import randomise
from stereosr_models.checkpoints import published


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    """No test reaches the network or the user's cache."""
    monkeypatch.setenv(published.MIRROR_VARIABLE, (tmp_path / "no-mirror").as_uri())
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def small():
    """Builds a small network in eval mode, with weights that make every branch count."""

    def build(name="cvhssr-t", **options):
        model = sm.build(name, **{"width": 8, "depth": 2, **options})
        randomise(model)
        return model.eval()

    return build


@pytest.fixture
def checkpoint(small, tmp_path):
    path = tmp_path / "small.pth"
    torch.save({"params": small().state_dict()}, path)
    return path


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback mirror that serves `folder` and lists its `requests`."""
    state = SimpleNamespace(folder=tmp_path / "mirror", requests=[])
    state.folder.mkdir()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            super().do_GET()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=state.folder)) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv(published.MIRROR_VARIABLE, f"http://127.0.0.1:{httpd.server_port}")
        yield state
        httpd.shutdown()


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
