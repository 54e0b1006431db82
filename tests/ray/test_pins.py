"""Pins, against a Ray that never answers."""

from contextlib import closing
from unittest import mock

from benchmarks.ray_cluster import ray_environment
from gcs_common.model.ray_names import native_name
from gcs_protos.v1.node_pb2 import Holding


def test_an_inherited_group_that_ray_had_granted_is_confirmed_however_slow_ray_is():
    with ray_environment():
        from gcs.ray.native import Adopted, Native
        from gcs.ray.pins import Pins

    native = mock.create_autospec(Native, instance=True)
    native.adopt.return_value = {native_name("g", 3): Adopted(mock.Mock(), True, {"n"})}
    holding = Holding(node_id="n", placement_group_id="g", epoch=3, bundle_count=1)
    holding.bundles.add(resources={"CPU": 1})
    with closing(Pins(native, lambda _: None)) as pins:
        answer = pins.hold(holding)
        pins.remove_orphans()
        assert not pins.reconcile({}).stuck
        assert answer.done() and answer.exception() is None
    assert not native.create.called and not native.remove.called
