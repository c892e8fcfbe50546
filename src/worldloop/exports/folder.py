"""Exports a checkpoint as a folder that transformers or peft loads, with the agent's settings and a model card."""

import json
import logging
import os
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from jinja2 import Environment

from worldloop.errors import RunError, UsageError, first_line
from worldloop.exports.agent import agent_file_of
from worldloop.model_loader import load_for_saving
from worldloop.models.loading import save_adapter, save_merged, saved_type
from worldloop.models.modalities import TEXT_ONLY, auto_class
from worldloop.runs.agent_file import AgentFile
from worldloop.runs.files import atomically
from worldloop.runs.folder import RunFolder
from worldloop.runs.forks import checkpoint_named
from worldloop.runs.notebook import Run

log = logging.getLogger(__name__)

_TYPES = ("float32", "bfloat16", "float16")


def export(
    source: str | Path | Run,
    out: str | Path,
    *,
    best: bool = False,
    adapter: bool = False,
    dtype: str | None = None,
    push: str | None = None,
    public: bool = False,
) -> dict[str, Any]:
    """Writes a trained model to a new folder, with the agent's settings, its prompts and a model card.

    Args:
        source: A checkpoint, or a run, finished or not, which stands for its last checkpoint.
        out: The new folder.
        best: Take the run's checkpoint with the best validation score.
        adapter: Write LoRA's adapter alone, and not the merged model.
        dtype: The merged weights' type. By default, the one that the base model is stored in.
        push: Also upload the folder to this repository of the Hugging Face Hub. This has not been run.
        public: Make that repository public, if it is new.

    Returns:
        The folder's `path`, the checkpoint's `step` and the weights' `dtype`.

    Example:
        worldloop.export("runs/demo", "demo-agent", best=True)
    """
    source, dtype = source.path if isinstance(source, Run) else source, dtype and str(dtype).removeprefix("torch.")
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"export takes the folder of a run or a checkpoint, and not a {type(source).__name__}")
    folder, (run, step) = Path(out), _chosen(Path(source), best)
    recipe, initial = run.recipe(), run.initial_folder()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists, and nothing in it is replaced; remove it, or choose another --out")
    if adapter and not recipe.model.lora:
        raise UsageError(f"{run.path} trained the whole model, and has no adapter; leave --adapter out")
    if dtype and adapter:
        raise UsageError("--dtype is for a merged model; leave it or --adapter out")
    if dtype and dtype not in _TYPES:
        raise UsageError(f'unknown --dtype "{dtype}"; choose from {", ".join(_TYPES)}')
    if push:
        _check_repository(push)
    stored, weights = agent_file_of(run), run.checkpoint(step) if step in run.checkpoints() else run.model
    policy = load_for_saving(weights)
    if adapter and policy.adapter is None:
        raise UsageError(f"{run.path} has no checkpoint left; its adapter is in {run.model / 'adapter'}")
    kind = torch.float32 if adapter else getattr(torch, dtype) if dtype else saved_type(recipe.model, initial)
    with atomically(folder) as partial:
        if adapter:
            save_adapter(policy, partial)
            policy.renderer.processor.save_pretrained(partial)
        else:
            save_merged(policy, partial, kind)
        stored.save(partial)
        card = _model_card(run, step, stored, push or folder.name, adapter, policy.model.config)
        (partial / "README.md").write_text(card, encoding="utf-8")
    if adapter and Path(base := initial or recipe.model.name).exists():
        log.warning("the adapter's base model is the folder %s, which others will need too", base)
    if push:
        _upload(folder, push, public)
    return {"path": str(folder), "step": step, "dtype": str(kind).removeprefix("torch.")}


def _chosen(source: Path, best: bool) -> tuple[RunFolder, int]:
    run = RunFolder.around(source)
    if run and not run.checkpoints() and (summary := run.summary()) and run.model.exists() and not best:
        return run, summary["steps"]
    run, step = checkpoint_named(source)
    if best and source.resolve() != run.path:
        raise UsageError(f"--best chooses among a run's checkpoints; name the run, {run.path}")
    if best and run.best_step() is None:
        raise UsageError(f"no checkpoint of {run.path} has a validation score; leave --best out")
    return run, (best and run.best_step()) or step


def _model_card(run: RunFolder, step: int, stored: AgentFile, name: str, is_adapter: bool, config: Any) -> str:
    """It may be published, so it names no path of this machine."""
    recipe = run.recipe()
    base = recipe.model.name
    is_on_hub = re.fullmatch(r"[\w.-]+/[\w.-]+", base) and not Path(base).exists()
    scores = [row for row in run.metrics() if row["step"] == step and row["kind"] != "train"]
    environment = Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"quoted": json.dumps, "cell": lambda text: re.sub(r"[^\w .,+-]", " ", str(text))}
    template = environment.from_string(files(__package__).joinpath("model_card.md").read_text(encoding="utf-8"))
    return template.render(
        name=name,
        base=base if is_on_hub else None,
        is_adapter=is_adapter,
        loader=auto_class(config) or TEXT_ONLY,
        step=step,
        stages=[stage for stage in recipe.stages if stage.steps],
        agent=stored.agent,
        prompts={label: prompt.instructions().splitlines() for label, prompt in stored.prompts.items()},
        scores=scores,
    )


def _check_repository(name: str) -> None:
    try:
        validate_repo_id(name)
    except ValueError as error:
        raise UsageError(f"--push takes a repository, such as owner/name: {error}") from None


def _upload(folder: Path, repository: str, public: bool) -> None:
    try:
        api = HfApi()
        created = api.create_repo(repository, private=not public, exist_ok=True)
        api.upload_folder(repo_id=created.repo_id, folder_path=folder)
    except Exception as error:  # The hub's client has many kinds of error.
        raise RunError(
            f"{folder} is written, and could not be uploaded: {first_line(error)}. "
            f"Log in with `hf auth login`, and run: hf upload {repository} {folder}"
        ) from error
