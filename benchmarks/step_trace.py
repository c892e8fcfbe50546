"""Lists the source files that one GRPO step on FrozenLake enters, and the calls from the loop to the rollout."""

import sys
import tempfile
import threading
from pathlib import Path

import worldloop

SOURCE = Path(worldloop.__file__).parent
SETTINGS = [
    "model.nano={width: 64, layers: 1, corpus: 20}",
    "stages=[{kind: sft, steps: 60, tasks: 8, lr: 1e-2, minibatch: 4}, "
    "{kind: rl, steps: 3, tasks: 4, group_size: 4, lr: 1e-4, algorithm: grpo}]",
    "evaluation={episodes: 1, every: 0, controls: false}",
]
TRACED_STEP = 62


class Tracer(worldloop.Watcher):
    """Records every function of worldloop that runs between the metrics of one step and those of the next."""

    def __init__(self):
        self.functions: dict[str, set[str]] = {}
        self.calls: list[str] = []
        self.tracing = False

    def row(self, row):
        if row["kind"] == "train":
            self.tracing = row["step"] == TRACED_STEP - 1
            sys.setprofile(self.trace if self.tracing else None)

    def trace(self, frame, event, _):
        if self.tracing and event == "call" and frame.f_code.co_filename.startswith(str(SOURCE)):
            self.functions.setdefault(_file(frame), set()).add(frame.f_code.co_name)
            if (_file(frame), frame.f_code.co_name) == ("rollout/play.py", "play") and not self.calls:
                while _file(frame) != "training/loop.py":
                    self.calls.insert(0, f"{_file(frame)}: {frame.f_code.co_qualname}")
                    frame = frame.f_back


def _file(frame) -> str:
    return Path(frame.f_code.co_filename).relative_to(SOURCE).as_posix()


def trace_step(folder: Path) -> Tracer:
    tracer = Tracer()
    threading.setprofile(tracer.trace)  # Environments run on threads of their own.
    try:
        worldloop.train(worldloop.load_recipe("demo", SETTINGS), folder, watcher=tracer)
    finally:
        threading.setprofile(None)
        sys.setprofile(None)
    return tracer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = trace_step(Path(scratch))
    for name, functions in sorted(found.functions.items()):
        print(f"{name:36} {' '.join(sorted(functions))[:120]}")
    print(f"\nThe step enters {len(found.functions)} files. The loop reaches the rollout in {len(found.calls)} calls:")
    print("\n".join(found.calls))
