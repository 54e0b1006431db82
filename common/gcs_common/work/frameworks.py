"""What training frameworks expect of a gang, and what to say when a launch will not suit them."""

import re

from gcs_common.model.quantities import GPU, UNIT
from gcs_common.model.requirements import OptionSpec
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record
from gcs_protos.v1.job_pb2 import JobAttempt
from gcs_protos.v1.work_pb2 import RunSpec

_LAUNCHER = re.compile(
    r"(?:^|[\s/])(?:torchrun|deepspeed|accelerate launch|torch\.distributed\.(?:run|launch))(?!\S)"
)


def is_launcher(spec: RunSpec) -> bool:
    """Whether a command starts a process for each GPU by itself, as far as its words show."""
    return bool(_LAUNCHER.search(" ".join(spec.command)))


def isolates_ranks(spec: RunSpec, option: OptionSpec) -> bool:
    """Whether each rank sees only its own GPUs, since `LOCAL_RANK` could not pick them out."""
    gpus = _most_gpus(option)
    return not spec.per_gpu and (gpus > 1 or is_launcher(spec) or (gpus > 0 and _is_script(spec)))


def advice(spec: RunSpec, option: OptionSpec, attempt: JobAttempt, group: Record) -> list[str]:
    """Sentences about a command's attempt. Each says what will go wrong, and what to change."""
    said, gpus = [], _most_gpus(option)
    if not spec.command:
        return []
    if is_launcher(spec):
        if spec.per_gpu and gpus > 1:
            said.append(
                "the command starts a process for each GPU itself, and --per gpu starts it once "
                "for each GPU too. Leave out --per gpu"
            )
        if "--standalone" in " ".join(spec.command).split() and len(attempt.ranks) > 1:
            said.append(
                f"--standalone keeps torchrun from meeting its {len(attempt.ranks) - 1} peers, so "
                "it will wait for them in vain. Leave it out"
            )
    elif gpus > 1 and not spec.per_gpu:
        unless = ", unless the script starts them with torchrun" * _is_script(spec)
        said.append(
            f"one process has {gpus} GPUs. Trainer, Lightning and most torchrun scripts need one "
            f"process for each, and would use one GPU or fail{unless}: add --per gpu, or use "
            "torchrun"
        )
    counts = [node.rank_count for node in attempt.nodes]
    if gpus and len(set(counts)) > 1 and not isolates_ranks(spec, option):
        said.append(
            f"the nodes have {' + '.join(map(str, counts[:8]))}{' ...' * (len(counts) > 8)} ranks. "
            "Lightning will fail, since it needs as many on each: ask for one equal bundle on each "
            "node, with --strategy STRICT_SPREAD"
        )
    devices = [
        (node.endpoint.node_id, device)
        for node in attempt.nodes
        for claim in node.bundles
        for device in group.grants[claim.bundle_index].devices
    ]
    if len(set(devices)) < len(devices):
        said.append("some ranks share a GPU, which NCCL refuses: ask for whole GPUs, or use gloo")
    return said


def _is_script(spec: RunSpec) -> bool:
    """Whether a command runs a shell script, in which there may be a launcher."""
    return any(word.endswith((".sh", ".bash")) for word in " ".join(spec.command).split())


def _most_gpus(option: OptionSpec) -> int:
    return max(-(-dict(bundle.resources).get(GPU, 0) // UNIT) for bundle in set(option.bundles))
