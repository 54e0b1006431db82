"""An inference engine shaped like vLLM's, in a group with a fallback.

It needs a daemon, and a Ray cluster with `gcs ray bridge`; docs/guides/coming-from-ray.md has the
commands. No GPU is touched, so Ray's nodes may merely declare theirs. Kill a node that the engine
runs on, and it starts again on whichever option fits then.
"""

import argparse

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import gcs_client


@ray.remote(num_cpus=0, num_gpus=1)
class Worker:
    """One shard of the model."""

    def gpu(self):
        return str(ray.get_gpu_ids()[0])

    def forward(self, prompt):
        return len(prompt)


@ray.remote
class Engine:
    """Like vLLM, it finds the group that it was started in, and puts a worker in each bundle."""

    def __init__(self, tensor_parallel_size):
        group = ray.util.get_current_placement_group()
        self.workers = [
            Worker.options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)
            ).remote()
            for index in range(tensor_parallel_size)
        ]

    def gpus(self):
        return sorted(ray.get([worker.gpu.remote() for worker in self.workers]))

    def generate(self, prompt):
        return sum(ray.get([worker.forward.remote(prompt) for worker in self.workers]))


def option(accelerator, gpus):
    return {
        "bundles": [{"GPU": 1}] * gpus,
        "strategy": "STRICT_PACK",
        "bundle_label_selector": {"ray.io/accelerator-type": accelerator},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    prompts = [f"prompt {number}" for number in range(parser.parse_args().requests)]
    answers = []

    def serve(placement):
        size = len(placement.bundles)
        within = gcs_client.ray.options(group, {}, placement=placement)
        engine = Engine.options(**within).remote(tensor_parallel_size=size)
        kind = placement.option.bundles[0].label_selector["ray.io/accelerator-type"].lower()
        gpus = " ".join(ray.get(engine.gpus.remote()))
        print(f"serving on {kind} with tensor parallel size {size}, GPUs {gpus}", flush=True)
        for prompt in prompts[len(answers) :]:
            answers.append(ray.get(engine.generate.remote(prompt)))

    ray.init("auto")
    with gcs_client.connect() as client:
        group = client.placement_group(**option("H100", 4), fallback_options=[option("A100", 2)])
        gcs_client.ray.supervise(group, serve)
    print(f"answered {len(answers)} requests")


if __name__ == "__main__":
    main()
