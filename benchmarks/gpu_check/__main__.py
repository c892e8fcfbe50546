"""Runs the `gpu` tests, the demo and one timed step at the 3B shape, and writes the results to one JSON file."""

import argparse
import contextlib
import os
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_check.runner import ROOT, Part, Report, pytest_arguments, run

USUAL = ["step", "tests", "fsdp", "memory", "demo"]  # With `sampling` they would not end in time.
SAMPLING = "tests/training/test_gpu.py::test_sampling_at_the_shape_of_qwen2_5_vl_3b"
STEP = "tests/training/test_gpu.py::test_a_step_at_the_shape_of_qwen2_5_vl_3b_fits_its_estimate"
DEMO = "tests/training/test_gpu.py::test_the_demo_learns"
MEMORY = "tests/training/test_gpu.py::test_a_real_lack_of_memory_halves_the_budget"
FSDP = "tests/training/distributed/test_ranks.py::test_fsdp_on_the_device_gives_the_gradient_of_one_process"


def installation(wheels: Path, target: Path) -> Part:
    """Into a folder that comes first on the path, so that the machine's own packages stay as they are."""
    options = ["--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--disable-pip-version-check"]
    files = sorted(map(str, wheels.resolve().glob("*.whl")))
    return Part("wheels", ["-m", "pip", "--isolated", "install", *options, "--target", str(target), *files], 60, True)


def checks(device: str, recipe: str) -> list[Part]:
    """The timed step comes first, so that the demo may use all the time that is left."""

    def tests(name: str, deadline: float, *selection: str, alone: bool = False) -> Part:
        arguments = pytest_arguments("-m", "gpu", f"--device={device}", *selection)
        return Part(name, arguments, deadline, alone, {} if alone else {"OMP_NUM_THREADS": "1"})

    # Only these files are collected, since others import extras that the machine may lack.
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text("utf-8")]
    others = [*map(str, files), *(f"--deselect={test}" for test in (STEP, SAMPLING, DEMO, MEMORY, FSDP))]
    return [
        Part("machine", ["-m", "benchmarks.gpu_check.machine", device], 60, alone=True),
        tests("step", 240, f"{STEP}[{recipe}]", alone=True),
        tests("sampling", 400, SAMPLING, alone=True),
        tests("tests", 300, *others),
        tests("fsdp", 240, FSDP),
        tests("memory", 120, MEMORY),
        tests("demo", 480, DEMO),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses with tiny shapes")
    parser.add_argument("--report", type=Path, default=Path("runs/gpu-check.json"), help="the JSON file")
    parser.add_argument("--wheels", type=Path, help="the folder that `make offline-wheels` filled")
    parser.add_argument("--recipe", choices=["one-gpu", "vagen-full"], default="one-gpu", help="of the timed step")
    parser.add_argument("--only", nargs="+", choices=[*USUAL, "sampling"], default=USUAL, help="these parts")
    parser.add_argument("--deadline", type=float, default=510, help="seconds after which every part is stopped")
    parser.add_argument("--jobs", type=int, default=max((os.cpu_count() or 1) // 2, 1), help="parts at a time")
    options = parser.parse_args()
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} holds no wheels; run `make offline-wheels` on a machine with a network")
    if options.report.is_dir():
        parser.error(f"{options.report} is a folder; name a file, such as {options.report / 'gpu-check.json'}")

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        packages = Path(scratch, "packages")
        path = [packages, ROOT / "src", ROOT, os.environ.get("PYTHONPATH")]
        os.environ.update(PYTHONPATH=os.pathsep.join(str(entry) for entry in path if entry), HF_HUB_OFFLINE="1")
        parts = [installation(options.wheels, packages)] if options.wheels else []
        parts += checks(options.device, options.recipe)
        parts = [part for part in parts if part.name in ("wheels", "machine", *options.only)]
        report = Report(options.report, parts, {"device": options.device, "recipe": options.recipe})
        with contextlib.suppress(KeyboardInterrupt):
            run(parts, report, Path(scratch), options.deadline, options.jobs)
    print(f"The check {'passed' if report.passed else 'failed'}. Its report is {options.report}.")
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
