"""Several processes, started by `mpiexec`. Without it there is a world of one rank."""

from tostatic_runtime.distributed.collectives import (
    ReduceOp,
    all_reduce,
    barrier,
    broadcast,
    get_rank,
    get_world_size,
    init_parallel_env,
)
from tostatic_runtime.distributed.placements import Partial, ProcessMesh, Replicate, Shard
from tostatic_runtime.distributed.tensor import DistributedTensor, reshard, shard_tensor
from tostatic_runtime.distributed.world import RankError

from .parallel import DataParallel, all_gather

__all__ = [
    "DataParallel",
    "DistributedTensor",
    "Partial",
    "ProcessMesh",
    "RankError",
    "ReduceOp",
    "Replicate",
    "Shard",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "get_rank",
    "get_world_size",
    "init_parallel_env",
    "reshard",
    "shard_tensor",
]
