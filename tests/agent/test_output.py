"""What a node keeps of its ranks' output."""

import asyncio

from gcs.agent.execution.output import OutputBuffer
from gcs_protos.v1.work_pb2 import Output


def fill(buffer, mebibytes):
    for n in range(mebibytes):
        buffer.append(Output(rank=n, lines=bytes(1 << 20)))


def read_all(buffer, cursor):
    found = []
    while cursor < buffer.end:
        output, cursor = buffer.read(cursor)
        buffer.acknowledge(cursor)
        found += output
    return found


def test_without_a_follower_old_output_is_dropped_and_the_next_one_is_told():
    buffer = OutputBuffer()
    fill(buffer, 40)
    asyncio.run(buffer.room())
    warning, *kept = read_all(buffer, 0)
    assert b"dropped" in warning.lines
    assert [output.rank for output in kept] == list(range(25, 40))


def test_writers_wait_for_a_slow_follower_who_loses_nothing():
    async def main():
        buffer = OutputBuffer()
        buffer.follow(0)
        fill(buffer, 40)
        room = asyncio.create_task(buffer.room())
        await asyncio.sleep(0)
        assert not room.done()
        assert [output.rank for output in read_all(buffer, 0)] == list(range(40))
        await room

    asyncio.run(main())


def test_writers_give_up_on_a_silent_follower_until_it_is_heard_again():
    async def main():
        buffer = OutputBuffer(patience=0.01)
        buffer.follow(0)
        fill(buffer, 40)
        await buffer.room()
        assert b"dropped" in buffer.read(0)[0][0].lines
        buffer.acknowledge(40)
        fill(buffer, 40)
        assert [output.rank for output in read_all(buffer, 40)] == list(range(40))

    asyncio.run(main())
