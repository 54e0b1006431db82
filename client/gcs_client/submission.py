"""Decides, from a group's options alone, where a task could run."""

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple, Self

from gcs_common.model import arguments
from gcs_common.model.errors import InfeasibleOnActiveOption, InvalidArgument, quote
from gcs_common.model.quantities import Resources, parse_resources, to_amounts
from gcs_common.model.requirements import Bundle, OptionSpec


class Needs(NamedTuple):
    """The resources that a task takes, in one bundle or, without an index, in any."""

    resources: Resources
    bundle_index: int | None

    @classmethod
    def parse(cls, resources: arguments.Amounts, bundle_index: int | None) -> Self:
        """Validate a user's arguments."""
        index: object = -1 if bundle_index is None else bundle_index
        if not isinstance(index, Integral) or int(index) < -1:
            raise InvalidArgument(f"bundle_index: is {quote(index)}, must be an index, -1 or None")
        amounts = parse_resources(arguments.amounts(resources, "resources"), "resources")
        return cls(amounts, None if index == -1 else int(index))

    def fit(self, bundle: Bundle) -> bool:
        """Whether a bundle is large enough."""
        held = dict(bundle.resources)
        return all(held.get(name, 0) >= units for name, units in self.resources)

    def fitting_options(self, options: Sequence[OptionSpec]) -> list[int]:
        """The indexes of the options that could hold the task; raises if there are none."""
        index = self.bundle_index
        wanted = slice(None) if index is None else slice(index, index + 1)
        fitting = [i for i, o in enumerate(options) if any(map(self.fit, o.bundles[wanted]))]
        if fitting:
            return fitting
        if index is not None and index >= (most := max(len(o.bundles) for o in options)):
            raise InvalidArgument(
                f"bundle_index: is {index}, but no option has over {most} bundles"
            )
        offers = [
            f"option {i} has {to_amounts(bundle.resources)}"
            for i, option in enumerate(options)
            for bundle in dict.fromkeys(option.bundles[wanted])
        ]
        shown = "; ".join(offers[:8]) + "; ..." * (len(offers) > 8)
        raise InvalidArgument(f"resources: no option of the group holds {self} ({shown})")

    def infeasible(self, options: Sequence[OptionSpec], active: int) -> InfeasibleOnActiveOption:
        """The error for a task that some options could hold, but not the active one."""

        def name(index: int) -> str:
            given = options[index].name
            return f"option {index}" + f" ({given!r})" * bool(given)

        return InfeasibleOnActiveOption(
            f"a task needs {self}, which the active {name(active)} cannot hold; "
            f"{' or '.join(map(name, self.fitting_options(options)))} would"
        )

    def __str__(self) -> str:
        where = "any bundle" if self.bundle_index is None else f"bundle {self.bundle_index}"
        return f"{to_amounts(self.resources)} in {where}"
