"""LogGOPS parameters as people write them."""

import re

from simspt.errors import InputError, about_option
from simspt.machine.machine import Machine, Piece
from simspt.machine.values import LEAST_RATE
from simspt.units import LONGEST_NS, NS_PER_S, SHORTEST_NS

_DEFAULTS = {"L": 2500.0, "o": 1500.0, "g": 1000.0, "G": 6.0, "O": 0.0, "S": 65535.0}
_LIMITS = dict.fromkeys("Log", LONGEST_NS) | dict.fromkeys("GO", NS_PER_S / LEAST_RATE)
_SETTING = re.compile(
    r"\s*([LogGOS])\s*=\s*((?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d\d?)?)\s*", re.ASCII
)


@about_option("loggops")
def parse_loggops(text: str) -> Machine:
    """The machine that `L=2500,o=1500` describes."""
    given: dict[str, float] = {}
    for part in filter(str.strip, text.split(",")):
        setting = _SETTING.fullmatch(part)
        if not setting or setting[1] in given:
            raise InputError(
                f"Cannot read {part.strip()!r}. Give each of L, o, g, G, O and S at most once, "
                "in nanoseconds or bytes with no unit, as in L=2500,o=1500,G=0.5."
            )
        name, number = setting[1], float(setting[2])
        if name in _LIMITS and number > _LIMITS[name]:
            raise InputError(f"{name} is over its limit of {_LIMITS[name]:g}.")
        given[name] = number if number >= SHORTEST_NS else 0.0
    value = _DEFAULTS | given
    return Machine().changed(
        name="LogGOPS " + ",".join(f"{name}={number:.12g}" for name, number in value.items()),
        unstated=frozenset(),
        latency_ns=value["L"],
        send_overhead_ns=value["o"],
        receive_overhead_ns=value["o"],
        gap_ns=value["g"],
        pieces=(Piece(ns_per_byte=value["G"]),),
        eager_limit=value["S"],
        cpu_ns_per_byte=value["O"],
    )
