"""What a node keeps of its ranks' output."""

import asyncio

from gcs.agent.execution.journal import Journal
from gcs_protos.v1.work_pb2 import Output


def fill(journal, mebibytes):
    for n in range(mebibytes):
        journal.append(Output(rank=n, lines=bytes(1 << 20)))


def read_all(journal, cursor):
    found = []
    while cursor < journal.end:
        output, cursor = journal.read(cursor)
        found += output
    return found


def test_without_a_follower_old_output_is_dropped_and_the_next_one_is_told():
    journal = Journal()
    fill(journal, 40)
    asyncio.run(journal.room())
    warning, *kept = read_all(journal, 0)
    assert b"dropped" in warning.lines
    assert [output.rank for output in kept] == list(range(25, 40))


def test_writers_wait_for_a_slow_follower_who_loses_nothing():
    async def main():
        journal = Journal()
        journal.follow(0)
        fill(journal, 40)
        room = asyncio.create_task(journal.room())
        await asyncio.sleep(0)
        assert not room.done()
        assert [output.rank for output in read_all(journal, 0)] == list(range(40))
        await room

    asyncio.run(main())
