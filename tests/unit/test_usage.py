"""Usage in virtual time, beside a plain sum of the same holdings."""

import math
from collections import Counter
from random import Random

import pytest

from gcs.core import HALF_LIFE, OwnerHolding
from gcs.core.slicing import run_to_end
from gcs.server.engine.usage import UsageLedger
from gcs.server.services.usage_report import UsageReport
from gcs_common.model import limits
from gcs_common.model.quantities import UNIT
from gcs_protos.v1.quota_service_pb2 import ListUsageRequest, UsageRecord

HOUR, DAY = 3600, 86400
START = 20_000 * DAY


class Books:
    """A ledger and its rows, and every change as it happened."""

    def __init__(self):
        self.rows, self.writes, self.changes, self.now = {}, 0, [], START
        self.restart()

    def restart(self):
        self.ledger = UsageLedger(sorted(self.rows.items()), self._put, self.now)

    def hold(self, held, namespace="a", owner="ann"):
        self.changes.append((self.now, held))
        units = {key: amount * UNIT for key, amount in held.items()}
        self.ledger.record([OwnerHolding(namespace, owner, units)], self.now)

    def wait(self, seconds):
        self.now += seconds
        run_to_end(self.ledger.thin(self.now))

    def report(self, own=None, **request):
        report = UsageReport(ListUsageRequest(**request), own)
        return list(map(UsageRecord.FromString, run_to_end(report.encode(self.ledger, self.now))))

    def seconds(self, since=0, until=None):
        (record,) = self.report(since=since, until=until) or [UsageRecord()]
        return {key: hours * HOUR for key, hours in record.hours.items()}, record.resolution

    def summed(self, since, until):
        total, ends = Counter(), [time for time, _ in self.changes[1:]] + [self.now]
        for (start, held), end in zip(self.changes, ends, strict=True):
            seconds = max(0, min(end, until) - max(start, since))
            total.update({key: amount * seconds for key, amount in held.items()})
        return dict(+total)

    def _put(self, key, point):
        self.writes += 1
        if point is None:
            del self.rows[key]
        else:
            self.rows[key] = point


@pytest.fixture
def books():
    return Books()


@pytest.mark.parametrize("seed", range(3))
def test_any_period_is_exact_or_says_within_what_span_it_is_not(books, seed):
    random = Random(seed)
    for longest in (8 * HOUR, 600, 20, 0.8):
        for _ in range(400):
            keys = random.sample(["CPU", "GPU", f"from-{longest}"], random.randint(0, 2))
            books.hold({key: random.randint(1, 8) for key in keys})
            books.wait(random.uniform(0, longest))
            if random.random() < 0.02:
                books.restart()
    for age, width in ((HOUR, 1), (DAY, 300), (35 * DAY, HOUR), (books.now - START, DAY)):
        for _ in range(40):
            since, until = sorted(books.now - random.uniform(0, age) for _ in range(2))
            used, resolution = books.seconds(since, until)
            assert resolution < width
            for key, seconds in books.summed(since, until).items():
                assert used.get(key, 0) == pytest.approx(seconds, abs=16 * resolution + 1e-4)
            since, until = (time // width * width for time in (since, until))
            assert books.seconds(since, until) == (pytest.approx(books.summed(since, until)), 0)


def test_a_busy_year_leaves_few_rows_and_a_quiet_one_writes_nothing(books):
    for number in range(365 * 24):
        books.hold({"GPU": 1 + number % 2})
        books.wait(HOUR)
    assert len(books.rows) < 365 + 36 * 24
    assert books.seconds() == ({"GPU": pytest.approx(1.5 * 365 * DAY)}, 0)
    books.wait(36 * DAY)
    writes = books.writes
    books.restart()
    books.hold({"GPU": 2})
    books.hold({}, owner="idle")
    books.wait(365 * DAY)
    assert (books.writes, len(books.rows)) == (writes, 1 + 365)


def test_changes_within_one_second_share_a_row_and_all_count(books):
    for gpus in (8, 0, 4, 0):
        books.hold({"GPU": gpus})
        books.wait(0.25)
    assert len(books.rows) == 2 and books.seconds() == ({"GPU": pytest.approx(3)}, 0)


def test_a_daemon_whose_clock_is_behind_goes_on_from_the_last_change(books):
    books.hold({"GPU": 1})
    books.wait(100)
    books.hold({"GPU": 2})
    books.now -= HOUR
    books.restart()
    books.wait(10)
    books.hold({})
    books.wait(10)
    assert books.seconds() == ({"GPU": pytest.approx(120)}, 0)


def test_recent_use_fades_and_is_summed_by_team(books):
    for owner in ("ann", "bob"):
        books.hold({"GPU": 1}, owner=owner)
    books.wait(HALF_LIFE)
    books.hold({}, owner="bob")
    books.wait(HALF_LIFE)
    books.restart()
    expected = UNIT * HALF_LIFE / math.log(2) * (3 / 4 + 1 / 4)
    assert books.ledger.recent_use(books.now) == {"a": {"GPU": pytest.approx(expected)}}


def test_use_within_a_guarantee_is_left_out_of_recent_use_and_is_not_reported_twice(books):
    books.hold({"GPU": 3})
    books.hold({"GPU": 2}, owner=None)
    books.wait(HALF_LIFE)
    books.restart()
    expected = UNIT * HALF_LIFE / math.log(2) / 2
    assert books.ledger.recent_use(books.now) == {"a": {"GPU": pytest.approx(expected)}}
    assert books.seconds() == ({"GPU": pytest.approx(3 * HALF_LIFE)}, 0)


def test_usage_is_divided_as_asked_and_a_user_sees_only_its_own_teams_owners(books):
    books.hold({"GPU": 3, "GPU:H100": 2, "CPU": 8})
    books.hold({"GPU": 1, "GPU:H100": 1}, "b", "bea")
    books.hold({"GPU": 4, "GPU:A100": 4}, "b", "bob")
    books.wait(HOUR)

    def rows(*by, **more):
        records = books.report(by=by, **more)
        hours = ({key: round(value, 9) for key, value in r.hours.items()} for r in records)
        return [(r.namespace, r.owner, r.model, next(hours)) for r in records]

    assert rows() == [("", "", "", {"GPU": 8, "CPU": 8})]
    assert rows("model") == [
        ("", "", "", {"GPU": 1, "CPU": 8}),
        ("", "", "A100", {"GPU": 4}),
        ("", "", "H100", {"GPU": 3}),
    ]
    assert rows("owner", namespace="b") == [
        ("", "bea", "", {"GPU": 1}),
        ("", "bob", "", {"GPU": 4}),
    ]
    assert rows("namespace", "owner", own="a") == [
        ("a", "ann", "", {"GPU": 3, "CPU": 8}),
        ("b", "", "", {"GPU": 5}),
    ]
    assert rows(since=books.now + 1) == []


def test_an_owner_that_holds_ever_new_resources_has_points_of_bounded_size(books):
    for number in range(2 * limits.USAGE_KEYS):
        books.hold({f"node:{number}": 1, f"worker-{number}": 1})
        books.wait(1)
    books.hold({"GPU": 1})
    books.wait(1)
    assert books.seconds()[0].keys() == {"GPU", *(f"worker-{n}" for n in range(limits.USAGE_KEYS))}
