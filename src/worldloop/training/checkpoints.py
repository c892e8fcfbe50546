"""Saves and restores all that the next step depends on."""

from dataclasses import asdict
from pathlib import Path

from worldloop.models.network import Network, copy_weights
from worldloop.models.weights import POLICY_FILE, load_tensors, save_tensors
from worldloop.runs.files import atomically, encode
from worldloop.runs.folder import Progress
from worldloop.training.learner import Learner

_LEARNER_FILE = "learner.safetensors"


def save_checkpoint(folder: Path, learner: Learner, progress: Progress) -> None:
    """There is no random state to save: every draw comes from the seed and the step."""
    with atomically(folder) as partial:
        partial.mkdir()
        save_tensors(learner.network.trainable(), partial / POLICY_FILE)
        save_tensors(learner.state_dict(), partial / _LEARNER_FILE)
        (partial / "progress.json").write_text(encode(asdict(progress)), encoding="utf-8")


def restore_policy(folder: Path, network: Network) -> None:
    copy_weights(network.trainable(), load_tensors(folder / POLICY_FILE))


def restore_learner(folder: Path, learner: Learner) -> None:
    learner.load_state_dict(load_tensors(folder / _LEARNER_FILE))
