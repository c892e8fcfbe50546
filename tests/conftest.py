import logging

import pytest
import torch
from hypothesis import settings

from tests.tiny_models import SMOLVLM, SMOLVLM_128_PIXELS, load, save_tiny

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _logs_reach_caplog():
    """The command line takes the logger over."""
    logger = logging.getLogger("worldloop")
    logger.handlers, logger.propagate = [], True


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
