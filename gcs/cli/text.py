"""Words for people: amounts, durations, counts, and users' text made safe for a terminal."""

import time
from collections.abc import Mapping

from gcs_common.model.text import count as count
from gcs_common.model.text import duration as duration
from gcs_common.model.text import is_plain
from gcs_common.model.text import short as short
from gcs_common.model.text import some as some


def plain(text: str) -> str:
    """Spell out whatever a terminal would act on instead of showing."""
    if is_plain(text):
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def amount(name: str, value: float) -> str:
    """An amount, in a form that flags and files accept. Memory may be rounded."""
    if name == "memory":
        scales = [
            (base**power, prefix)
            for power, prefixes in ((4, "Ti T"), (3, "Gi G"), (2, "Mi M"), (1, "Ki k"))
            for base, prefix in zip((1024, 1000), prefixes.split(), strict=True)
            if value >= base**power
        ]
        exact = [entry for entry in scales if not value % entry[0] and value < entry[0] * 1000]
        if usable := exact or [entry for entry in scales if entry[1].endswith("i")]:
            return f"{value / usable[0][0]:.1f}".removesuffix(".0") + usable[0][1]
    return f"{value:.4f}".rstrip("0").removesuffix(".")


def amounts(resources: Mapping[str, float]) -> str:
    """As in `CPU=8,memory=16Gi`."""
    return ",".join(f"{name}={amount(name, resources[name])}" for name in sorted(resources))


def pairs(mapping: Mapping[str, str]) -> str:
    """As in `rack=r1 zone=a`."""
    return " ".join(f"{key}={mapping[key]}" for key in sorted(mapping))


def age(since: float) -> str:
    """The whole seconds since a Unix time."""
    return duration(int(time.time() - since))


def moment(unix_time: float) -> str:
    """A time in the local zone."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))
