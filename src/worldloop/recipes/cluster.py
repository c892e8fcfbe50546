"""A recipe's `cluster`: which processes learn, and which sample."""

from typing import Annotated, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from worldloop.envs.names import check_address
from worldloop.errors import UsageError
from worldloop.recipes.sections import Count, Positive, Section, Weight, Whole, aliased

VLLM_KEY = "VLLM_API_KEY"
IMPORTANCE_CAP = 2.0
_ONE_PROCESS = "start_vllm is for one process on one GPU"


class ClusterSettings(Section):
    model_config = ConfigDict(hide_input_in_errors=True)  # a wrong address may hold a key

    learners: Whole = 0
    """Ranks of the learner that Ray starts. With 0 it runs in this process, or on the ranks that `torchrun` started."""
    shard_over: Count | None = None
    """Ranks that hold one copy of the weights between them, such as a machine's 8. By default, all of them."""
    workers: Whole = 0
    """Rollout workers that Ray starts. With 0, the learner's own processes play."""
    ahead: Whole = aliased("ahead", 0)
    """Async RL: the most steps by which the workers' weights may lag behind the learner's."""
    importance_cap: Annotated[float, Field(ge=1)] = IMPORTANCE_CAP
    """The largest importance weight, which corrects for a sampler that rounds otherwise or has older weights."""
    vllm: list[str] = []
    """Sample from these vLLM servers, one address for each replica, such as `http://localhost:8000`."""
    start_vllm: bool = False
    """Start vLLM on the learner's GPU, put it to sleep for each update, and end it with the run."""
    vllm_program: str = "vllm"
    """The program that `start_vllm` runs, such as `vllm-env/bin/vllm`."""
    vllm_arguments: list[Annotated[str, BeforeValidator(str)]] = []
    """More arguments for its `serve`, such as `[--gpu-memory-utilization, 0.5]`. They replace worldloop's own."""
    address: str | None = None
    """The Ray cluster, as `auto` or `host:port`. By default `RAY_ADDRESS`, or else a private one on this machine."""
    cpus: Positive = 1.0
    """Cores that Ray sets aside for each learner and each worker."""
    worker_gpus: Annotated[Weight, Field(le=1)] | None = None
    """A worker's share of a GPU. By default 1 if the model runs on GPUs, and 0 with `vllm`."""
    timeout: Positive = 1800.0
    """Seconds that a rank or a worker may keep the others waiting."""

    @field_validator("vllm")
    @classmethod
    def _plain_addresses(cls, urls: list[str]) -> list[str]:
        for url in urls:
            check_address(url, "each of vllm", VLLM_KEY)
        return list(dict.fromkeys(url.rstrip("/").removesuffix("/v1") for url in urls))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.ahead and not self.workers:
            raise ValueError("max_off_policy_steps needs rollout workers; set cluster.workers to 1 or more")
        if self.learners and self.shard_over and self.learners % self.shard_over:
            raise ValueError(f"shard_over must divide the {self.learners} learners; change one of them")
        if self.start_vllm and (self.vllm or self.uses_ray):
            raise ValueError(f"{_ONE_PROCESS}, with no learners, workers or vllm; remove those, or start_vllm")
        return self

    def check_torchrun(self, ranks: int) -> None:
        if self.start_vllm and ranks > 1:
            raise UsageError(f"cluster.{_ONE_PROCESS}; under torchrun, start the servers and list them in cluster.vllm")
        if self.learners:
            raise UsageError("torchrun and cluster.learners would both start the ranks; set cluster.learners=0")
        if ranks % (self.shard_over or 1):
            raise UsageError(f"cluster.shard_over must divide torchrun's {ranks} ranks; change one of them")

    @property
    def uses_ray(self) -> bool:
        return bool(self.learners or self.workers)

    @property
    def uses_vllm(self) -> bool:
        return bool(self.vllm or self.start_vllm)

    @property
    def learners_sample(self) -> bool:
        """Whether each rank of the learner needs all the weights on its device, to sample from."""
        return not self.workers and not self.uses_vllm
