"""What a trainer's process is told, and how it takes its turn: a line in for each step, and a line out."""

import json
import os
import re
import resource
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.race.workloads import CALL, REPLY_TOKENS, Workload


@dataclass(frozen=True)
class Job:
    """`tasks` has the seeds of each step's groups. `settings` are the trainer's own."""

    workload: Workload
    folder: str
    rules: str
    instructions: str
    tasks: list[list[int]]
    device: str = "cpu"
    checkpointing: bool = False
    dtype: str = "float32"
    settings: dict[str, Any] = field(default_factory=dict)


class Turns:
    """The trainer's side of the conversation. All else that it prints goes to standard error."""

    def __init__(self) -> None:
        self._out = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        fields = json.loads(sys.stdin.readline())
        self.job = Job(**fields | {"workload": Workload(**fields["workload"])})
        self._began = 0.0

    def say(self, **figures: Any) -> None:
        """Reports, and waits for the next turn. The process ends when there is none."""
        print(json.dumps(figures), file=self._out)
        if not sys.stdin.readline():
            raise SystemExit(0)
        self._began = self.now()

    def now(self) -> float:
        if self.job.device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter()

    def seconds(self) -> float:
        return self.now() - self._began

    def peak_bytes(self) -> int:
        """The process's resident memory on a CPU; what torch allocated on a GPU."""
        if self.job.device != "cpu":
            return torch.cuda.max_memory_allocated()
        if sys.platform == "darwin":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # On Linux, getrusage would count the peak of the process that started this one.
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


class Forcing:
    """A reply is free text with no special token and no "<", and then the call. So each has `REPLY_TOKENS`."""

    def __init__(self, tokenizer: Any) -> None:
        self.call = [*tokenizer.encode(CALL, add_special_tokens=False), tokenizer.eos_token_id]
        marked = {index for piece, index in tokenizer.get_vocab().items() if "<" in piece}
        self.banned = torch.tensor(sorted(marked | set(tokenizer.added_tokens_decoder)))

    def token_after(self, count: int) -> int | None:
        """What must follow `count` tokens of a reply, if anything."""
        index = count - (REPLY_TOKENS - len(self.call))
        return self.call[index] if index >= 0 else None
