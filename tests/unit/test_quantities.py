"""Amounts round down to a unit, as in Ray, and those that are a whole number of units stay so."""

import random

import pytest

from gcs_common.model import limits
from gcs_common.model.errors import InvalidArgument
from gcs_common.model.quantities import UNIT, parse_resources, to_amount, to_units


@pytest.mark.parametrize(("name", "whole"), [("GPU", 1), ("CPU", 96), ("memory", 2 << 40)])
def test_n_shares_fit_and_could_be_no_larger(name, whole):
    total = to_units(name, whole)
    assert [n for n in range(1, UNIT + 1) if to_units(name, whole / n) != total // n] == []


def test_every_amount_that_is_typed_with_four_decimals_or_was_stored_is_exact():
    rng = random.Random(0)
    large = (rng.randrange(1 << bits) for bits in range(16, 47) for _ in range(1000))
    for units in (*range(5 * UNIT), *large, limits.UNITS - 1, limits.UNITS):
        assert to_units("CPU", float(f"{units // UNIT}.{units % UNIT:04}")) == units
        assert to_units("CPU", to_amount("CPU", units)) == units
        assert to_units("memory", to_amount("memory", units)) == units


@pytest.mark.parametrize(
    ("amount", "units"),
    [(1 - 0.9, 1000), (0.1 + 0.2, 3000), (0.57 * 100, 57 * UNIT), (0.00019, 1), (0.99999, 9999)],
)
def test_noise_from_arithmetic_costs_no_unit_and_a_fifth_decimal_is_dropped(amount, units):
    assert parse_resources({"GPU": amount}, "") == (("GPU", units),)


def test_less_than_a_unit_is_refused():
    with pytest.raises(InvalidArgument, match=r"rounds to zero; the smallest amount is 0\.0001"):
        parse_resources({"CPU": 0.00009}, "")
