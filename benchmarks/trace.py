"""Reads the openb trace: the nodes and requests of a production GPU cluster at Alibaba.

Weng et al. published it with "Beware of Fragmentation" (USENIX ATC 2023), under `data/csv` of
https://github.com/hkust-adsl/kubernetes-scheduler-simulator.
"""

import csv
from pathlib import Path
from typing import NamedTuple

from gcs_common.model.labels import ACCELERATOR_TYPE
from gcs_protos.v1.node_pb2 import NodeSpec
from gcs_protos.v1.spec_pb2 import BundleSpec

_POD_LIST = "openb_pod_list_"


class Pod(NamedTuple):
    """One request. The times are in seconds, and are 0 in lists that have none."""

    bundle: BundleSpec
    gpus: float
    created: float
    deleted: float


def list_names(folder: Path) -> list[str]:
    """The pod lists in a folder."""
    return sorted(path.stem.removeprefix(_POD_LIST) for path in folder.glob(f"{_POD_LIST}*.csv"))


def read_nodes(folder: Path) -> list[NodeSpec]:
    """The nodes that have GPUs."""
    return [
        NodeSpec(
            node_id=row["sn"],
            resources={**_host(row), "GPU": int(row["gpu"])},
            labels={ACCELERATOR_TYPE: row["model"]},
        )
        for row in _rows(folder / "openb_node_list_gpu_node.csv")
    ]


def read_pods(folder: Path, name: str) -> list[Pod]:
    """One of the pod lists."""
    pods = []
    for row in _rows(folder / f"{_POD_LIST}{name}.csv"):
        devices = int(row["num_gpu"])
        gpus = int(row["gpu_milli"]) / 1000 if devices == 1 else devices
        bundle = BundleSpec(resources={**_host(row), "GPU": gpus})
        if models := row.get("gpu_spec"):
            bundle.label_selector[ACCELERATOR_TYPE] = f"in({models.replace('|', ',')})"
        times = (float(row.get(column) or 0) for column in ("creation_time", "deletion_time"))
        pods.append(Pod(bundle, gpus, *times))
    return pods


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def _host(row: dict[str, str]) -> dict[str, float]:
    return {"CPU": int(row["cpu_milli"]) / 1000, "memory": int(row["memory_mib"]) << 20}
