"""Elastic sizes, as a ladder of options."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from gcs_common.model import limits
from gcs_common.model.errors import InvalidArgument, quote


def elastic(
    bundle: Mapping[str, float], minimum: int, maximum: int, step: int = 1, **shape: Any
) -> dict[str, Any]:
    """Arguments for `placement_group` that ask for as many copies of a bundle as will fit.

    The sizes run from `maximum` down by `step`, and always end with `minimum`. `shape` applies to
    each of them: `strategy`, `topology_strategy`, and one `bundle_label_selector` for all bundles.
    """
    for name, count in (("minimum", minimum), ("maximum", maximum), ("step", step)):
        if not isinstance(count, (int, Integral)) or count < 1:
            raise InvalidArgument(f"{name}: is {quote(count)}, must be a whole number above 0")
    if minimum > maximum:
        raise InvalidArgument(f"minimum: is {minimum}, which is above the maximum of {maximum}")
    limits.check_count(maximum, limits.BUNDLES_PER_OPTION, "bundles", "maximum")
    sizes = [*range(maximum, minimum, -step), minimum]
    limits.check_count(len(sizes), limits.OPTIONS_PER_GROUP, "sizes", f"a step of {step}")
    primary, *fallbacks = ({"bundles": [bundle] * size, **shape} for size in sizes)
    return {**primary, "fallback_options": fallbacks}
