"""A Ray Serve deployment whose replicas each own a group, and so need not have the same shape.

It needs a daemon, and a Ray cluster with `gcs ray bridge`; docs/guides/ray-serve.md has the
commands. The engine is that of `ray_engine.py`, and touches no GPU.
"""

import asyncio
import threading

import ray
from ray import serve
from ray_engine import Engine, option

import gcs_client

# A replica holds no GPU itself. Keeping off the GPU nodes lets it outlive them.
OFF_GPU_NODES = {"num_cpus": 0, "label_selector": {"ray.io/accelerator-type": "!in(H100,A100)"}}


@serve.deployment(num_replicas=2, ray_actor_options=OFF_GPU_NODES)
class Model:
    def __init__(self):
        self.client = gcs_client.connect()
        self.group = self.client.placement_group(
            **option("H100", 2), fallback_options=[option("A100", 1)]
        )
        self.placement, self.engine, self.starting = None, None, threading.Lock()
        self.crashed = False
        # Serve sends no request until this has returned.
        self.generate("warm up")

    async def __call__(self, request):
        return await asyncio.to_thread(self.generate, (await request.body()).decode())

    def generate(self, prompt):
        """A request that meets a loss is repeated on the next placement."""

        def attempt(placement):
            answer = ray.get(self.engine_on(placement).generate.remote(prompt))
            kind = placement.option.bundles[0].label_selector["ray.io/accelerator-type"]
            return {"answer": answer, "shape": f"{len(placement.bundles)} x {kind}"}

        try:
            return gcs_client.ray.supervise(self.group, attempt)
        except ray.exceptions.RayActorError:
            self.crashed = True  # The engine has died although its nodes have not.
            raise

    def engine_on(self, placement):
        with self.starting:
            if self.placement is None or placement.epoch > self.placement.epoch:
                within = gcs_client.ray.options(self.group, {}, placement=placement)
                self.engine = Engine.options(**within).remote(len(placement.bundles))
                self.placement = placement
            return self.engine

    async def check_health(self):
        """With nowhere to go, give way to a new replica, which gets requests once it is placed."""
        if self.crashed:
            raise RuntimeError("the engine has crashed")
        if not await asyncio.to_thread(self.group.wait, 5):
            raise RuntimeError("the group has no placement")

    def __del__(self):
        self.client.close()


app = Model.bind()
