"""Why a factor is on the list, in words."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from simspt.analysis.inspect.estimate import StaticProfile
from simspt.analysis.inspect.factors import Suspect
from simspt.analysis.inspect.labels import Labeller
from simspt.analysis.inspect.routines import Routine, Transfer, Way
from simspt.support.text import counted, shorten

_MOSTLY = 0.7
_NAME_WIDTH = 50

_Step = tuple[Routine, Transfer]


def reasons(estimate: StaticProfile, labels: Labeller, suspects: Sequence[Suspect]) -> list[str]:
    chains = [estimate.chain(each.spot.routine.start) for each in suspects]
    loops = [next((s for s in chain if s[0].depth(s[1].block)), None) for chain in chains]
    heaviest = labels.functions([each.spot.address for each in suspects])
    asked = [by.binary.base + by.addresses[call.block] for by, call in filter(None, loops)]
    names = iter(labels.functions(asked))
    texts = []
    for suspect, own, chain, outermost in zip(suspects, heaviest, chains, loops, strict=True):
        driver = shorten(next(names).name, _NAME_WIDTH) if outermost else ""
        parts = [_loops(suspect, chain, driver), *_setting(estimate, suspect, chain)]
        if suspect.site.kind == "function" and own.id != suspect.site.id:
            parts.insert(0, f"Its heaviest part is {own.name}.")
        texts.append(" ".join(parts))
    return texts


def _loops(suspect: Suspect, chain: list[_Step], driver: str) -> str:
    routine, block, _ = suspect.spot
    own, above = routine.depth(block), sum(by.depth(call.block) for by, call in chain)
    if not own + above:
        return f"It {'is taken' if suspect.site.kind == 'lock' else 'lies'} in no loop."
    subject = {"loop": "It is", "lock": "It is taken"}.get(suspect.site.kind, "Its work is")
    text = f"{subject} {counted(own + above, 'loop')} deep"
    if not above:
        return f"{text}."
    where = f"{above} of them in its callers" if own else "all in its callers"
    return f"{text}, {where}, from {driver}." if own + above > 1 else f"{text}, in {driver}."


def _setting(estimate: StaticProfile, suspect: Suspect, chain: list[_Step]) -> Iterator[str]:
    routine, block, _ = suspect.spot
    setting = estimate.setting(spot[:2] for spot in suspect.spots)
    if setting.locked > _MOSTLY:
        is_lock = suspect.site.kind == "lock"
        yield f"{'Others wait while it is held' if is_lock else 'It runs under a lock'}."
    if setting.one_rank > _MOSTLY:
        yield "It runs on one rank only."
    if setting.one_thread > _MOSTLY:
        yield "It runs on one thread only."
    elif setting.in_team > _MOSTLY:
        yield "It runs in an OpenMP region."
    elif setting.in_thread > _MOSTLY:
        yield "It runs in threads that the program starts."
    elif estimate.has_teams and setting.in_step > _MOSTLY:
        yield "It is serial code between OpenMP regions."
    own_thread = takewhile(lambda step: step[1].way not in (Way.TEAM, Way.THREAD), reversed(chain))
    places = [(routine, block), *((by, call.block) for by, call in own_thread)]
    around = (_between(estimate, *place, setting.in_step > _MOSTLY) for place in places)
    if between := next(filter(None, around), None):
        yield between
    if any(call.pointer is not None or call.way is Way.ADDRESS for _, call in chain):
        yield "It is reached through a pointer, so the input may decide whether it runs."
    elif not chain and estimate.graph.main not in (None, routine.start):
        yield "Nothing is seen to call it."


def _between(estimate: StaticProfile, routine: Routine, block: int, recurs: bool) -> str | None:
    """The synchronisations before and after a block: in the nearest loop that has any, or else
    in the function."""
    graph, place = estimate.graph, {each: at for at, each in enumerate(routine.order)}
    steps = [each for each in routine.transfers if each.block != block and graph.is_step(each)]
    for loop in (*routine.around(block), None):
        inside = [each for each in steps if loop is None or loop in routine.around(each.block)]
        earlier = sum(place[each.block] < place.get(block, 0) for each in inside)
        if inside and (loop is not None or 0 < earlier < len(inside)):
            before = graph.step_call(inside[earlier - 1], -1)
            after = graph.step_call(inside[earlier % len(inside)], 0)
            if before and after:
                calls = f"calls of {before}" if before == after else f"{before} and {after}"
                return f"{'Each time, it' if recurs else 'It'} comes between {calls}."
    return None
