import gc
import io
import logging
import os
import sys

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():  # Triton reads this when it is first imported, as it is below.
    os.environ["TRITON_INTERPRET"] = "1"

from tests.system_packages import is_missing
from tests.tiny_models import SMOLVLM, SMOLVLM_128_PIXELS, load, save_tiny
from worldloop.cli import main

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # A full collection walks every library that any test has imported.

# Files whose tests start processes or servers, or train whole runs. `make test-fast` leaves them out.
SLOW = (
    "tests/cli/",
    "tests/docs/test_examples.py",
    *(f"tests/envs/test_{name}.py" for name in ("adapters", "svg", "workers")),
    "tests/envs/screens/test_android.py",
    "tests/envs/tools/",
    "tests/library/",
    "tests/models/test_real_server.py",
    "tests/programs/",
    "tests/sweeps/test_sweeps.py",
    *(f"tests/test_{name}.py" for name in ("benchmarks", "evaluation", "gpu_check", "structure")),
    "tests/training/distributed/",
    *(
        f"tests/training/test_{name}.py"
        for name in ("clips", "distillation", "loop", "replay_and_noise", "resume", "techniques", "world_model")
    ),
    "tests/worldmodel/test_serving.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(SLOW) or item.get_closest_marker("hub") or item.get_closest_marker("needs"):
            item.add_marker("slow")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses the tests marked gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and item.config.getoption("device") == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    for (package,) in (marker.args for marker in item.iter_markers("needs")):
        if is_missing(package):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs: sudo apt-get install {package}")


@pytest.fixture(autouse=True)
def _logs_reach_caplog():
    """The command line takes the logger over."""
    logger = logging.getLogger("worldloop")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(autouse=True)
def _own_cache_folder(tmp_path_factory, monkeypatch):
    """Image features stay out of the user's own cache."""
    monkeypatch.setenv("WORLDLOOP_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def device(request):
    """Where the tests marked `gpu` run."""
    return request.config.getoption("device")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")

    def folder(name):
        if not (root / name).exists():
            save_tiny(name, root / name)
        return root / name

    return folder


@pytest.fixture
def network(tiny_folder):
    """Loads a tiny model by its architecture's name, or the real SmolVLM."""

    def make(name="nano", **settings):
        if name == "smolvlm":
            return load(SMOLVLM, processor=SMOLVLM_128_PIXELS, lora={"rank": 4}, **settings)
        return load(tiny_folder(name), **settings)

    return make


@pytest.fixture
def cli(capsys, monkeypatch):
    def run(*arguments, keys=""):
        monkeypatch.setattr(sys, "argv", ["worldloop", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(keys))
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
