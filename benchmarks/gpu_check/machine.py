"""Records the cards and the versions that `gpu_check` will use. It fails if `cuda` is asked for and absent."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys

from benchmarks.gpu_check.runner import record


def versions() -> dict[str, str]:
    """Of two copies of a package, the one that comes first on the path."""
    names = {name.lower() for package in importlib.metadata.distributions() if (name := package.metadata["Name"])}
    return {name: importlib.metadata.version(name) for name in sorted(names)}


def main(device: str) -> None:
    machine = {"python": platform.python_version(), "platform": platform.platform(), "cores": os.cpu_count()}
    machine |= {"cards": [], "versions": versions()}
    try:
        import torch

        machine |= {"torch": torch.__version__, "cuda": torch.version.cuda}
        if device == "cpu":
            return
        if not torch.cuda.is_available():
            sys.exit("torch finds no CUDA device; to rehearse without one, run: make gpu-check DEVICE=cpu")
        for card in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
            capability = f"{card.major}.{card.minor}"
            machine["cards"].append({"name": card.name, "memory": card.total_memory, "capability": capability})
        machine["cudnn"] = torch.backends.cudnn.version()
        if shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            machine["driver"] = subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]
    finally:
        record(machine=machine)


if __name__ == "__main__":
    main(sys.argv[1])
