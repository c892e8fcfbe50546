"""Times a training step against TRL's, sampling against CTranslate2's, or worldloop alone. See docs/performance.md."""

import argparse
import importlib
import tempfile
from dataclasses import replace
from pathlib import Path

import yaml

from benchmarks.race.options import BUILD, TRL_PYTHON, Options
from benchmarks.race.settings import check_trl, variants
from benchmarks.race.workloads import QWEN_SHAPES, WORKLOADS
from worldloop import UsageError, load_recipe
from worldloop.errors import suggest


def setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f'write "{text}" as KEY=VALUE')
    return key, value


parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
parser.add_argument("part", nargs="?", choices=["race", "sampling", "techniques", "scaling", "slow"], default="race")
parser.add_argument("--workload", action="append", choices=WORKLOADS, help="for race and techniques; repeatable")
parser.add_argument("--steps", type=int, help="timed steps of each trainer: 3 against a peer, and otherwise 1")
parser.add_argument("--device", default="cpu", help="cpu, or cuda for bfloat16 with activation checkpointing")
parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="for both sides; bfloat16 on a GPU")
parser.add_argument("--model", choices=QWEN_SHAPES, help="random weights of this shape, for every workload")
parser.add_argument("--only", action="append", default=[], metavar="TECHNIQUE", help="turn it off; repeatable")
parser.add_argument("--release", type=Path, metavar="FOLDER", help="for sampling: a checkout of 15f68f7, as a peer")
parser.add_argument(
    "--set", action="append", default=[], type=setting, metavar="KEY=VALUE", help="a key of worldloop's recipe"
)
parser.add_argument(
    "--trl",
    action="append",
    default=[],
    type=setting,
    metavar="KEY=VALUE",
    help="route=own or rollout_func; micro_batch=1, 2, 4, 8 or 16 episodes; cache_implementation=static or null",
)
parser.add_argument("--out", type=Path, default=BUILD, help="the folder for the models and the JSON (build)")


def read(arguments: argparse.Namespace) -> Options:
    """Refuses a mistake before torch is imported, or a trainer started."""
    racing = arguments.part == "race"
    names = arguments.workload or (list(WORKLOADS) if racing else ["vision_single_turn"])
    workloads = [replace(WORKLOADS[name], model=arguments.model or WORKLOADS[name].model) for name in names]
    trl = {key: yaml.safe_load(value) for key, value in arguments.trl}
    if arguments.steps is not None and arguments.steps < 1:
        raise UsageError("--steps must be 1 or more")
    for workload in workloads:
        check_trl(workload, trl)
        for name in arguments.only:
            if name not in (shown := variants(workload, arguments.device)):
                raise UsageError(f'{workload.name} shows no technique "{name}"; {suggest(name, shown)}')
    load_recipe("demo", [f"{key}={value}" for key, value in arguments.set])
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=arguments.out).close()
    except OSError as error:
        raise UsageError(f"cannot write to {arguments.out}: {error.strerror}") from None
    if arguments.device != "cpu" and not (
        arguments.device == "cuda" and importlib.import_module("torch").cuda.is_available()
    ):
        raise UsageError(f'there is no device "{arguments.device}" here; use cpu, or cuda on a machine with a GPU')
    dtype = arguments.dtype or ("float32" if arguments.device == "cpu" else "bfloat16")
    emulated = arguments.device == "cpu" and dtype == "bfloat16" and arguments.model != "qwen2.5-vl-tiny"
    if emulated and not importlib.import_module("worldloop.models.loading").cpu_has_bfloat16():
        raise UsageError("this CPU has no bfloat16 instructions, so a race in that type would time their emulation")
    if (racing or (arguments.part == "sampling" and arguments.device == "cpu")) and not TRL_PYTHON.exists():
        raise UsageError("TRL is not installed; `make bench` installs it, and passes ARGS on to this program")
    steps, out = arguments.steps or (3 if racing or arguments.part == "sampling" else 1), arguments.out.resolve()
    own, release = dict(arguments.set), arguments.release and arguments.release.resolve()
    if release and not (release / "src" / "worldloop" / "models" / "sampler.py").exists():
        raise UsageError(f"{release} is no checkout of 15f68f7; make one with: git worktree add FOLDER 15f68f7")
    return Options(workloads, steps, arguments.device, arguments.model, arguments.only, own, trl, out, dtype, release)


arguments = parser.parse_args()
try:
    options = read(arguments)
except UsageError as error:
    parser.exit(2, f"error: {error}\n")
importlib.import_module(f"benchmarks.race.{arguments.part}").main(options)
