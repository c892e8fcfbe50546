"""Times worldloop against TRL (`race`), or alone (`techniques`, `scaling`, `slow`). See docs/performance.md."""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
import yaml

from benchmarks.race import race, scaling, slow, techniques
from benchmarks.race.models import QWEN_SHAPES
from benchmarks.race.runner import BUILD, TRL_PYTHON, Options
from benchmarks.race.workloads import WORKLOADS

PARTS = {"race": race, "techniques": techniques, "scaling": scaling, "slow": slow}


def setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f'write "{text}" as KEY=VALUE')
    return key, value


parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
parser.add_argument("part", nargs="?", choices=PARTS, default="race")
parser.add_argument("--workload", action="append", choices=WORKLOADS, help="for race and techniques; repeatable")
parser.add_argument("--steps", type=int, help="timed steps of each trainer: 3 in the race, and otherwise 1")
parser.add_argument("--device", default="cpu", help="cpu, or cuda for bfloat16 with activation checkpointing")
parser.add_argument("--model", choices=QWEN_SHAPES, help="random weights of this shape, for every workload")
parser.add_argument("--only", action="append", default=[], metavar="TECHNIQUE", help="for techniques; repeatable")
parser.add_argument("--set", action="append", default=[], type=setting, help="KEY=VALUE for worldloop's recipe")
parser.add_argument("--trl", action="append", default=[], type=setting, help="route, micro_batch, cache_implementation")
parser.add_argument("--out", type=Path, default=BUILD, help="the folder for the models and the JSON")
arguments = parser.parse_args()

names = arguments.workload or (list(WORKLOADS) if arguments.part == "race" else ["vision_multi_turn"])
workloads = [replace(WORKLOADS[name], model=arguments.model or WORKLOADS[name].model) for name in names]
trl = {key: yaml.safe_load(value) for key, value in arguments.trl}
known = {name for workload in workloads for name in techniques.variants(workload)}
if arguments.steps is not None and arguments.steps < 1:
    parser.error("--steps must be 1 or more")
if arguments.device != "cpu" and not (arguments.device == "cuda" and torch.cuda.is_available()):
    parser.error(f'there is no device "{arguments.device}" here; use cpu, or cuda on a machine with a GPU')
if unknown := set(arguments.only) - known:
    parser.error(f"these workloads cannot show {min(unknown)}; choose from {', '.join(sorted(known))}")
if trl.keys() - {"route", "micro_batch", "cache_implementation"} or trl.get("route", "own") not in (
    "own",
    "rollout_func",
):
    parser.error("--trl takes route=own or rollout_func, micro_batch=EPISODES and cache_implementation=static or null")
if arguments.part == "race" and not TRL_PYTHON.exists():
    parser.error("TRL is not installed; `make bench` installs it, and passes ARGS on to this program")

steps = arguments.steps or (3 if arguments.part == "race" else 1)
out = arguments.out.resolve()
options = Options(workloads, steps, arguments.device, arguments.model, arguments.only, dict(arguments.set), trl, out)
PARTS[arguments.part].main(options)
