"""Reducing a case that simspt gets wrong to the smallest program that it still gets wrong."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from validation.generated.cases import Case, called
from validation.generated.grammar import Part


def shrunk(case: Case, fails: Callable[[Case], bool]) -> Case:
    """Each simplification is tried once, as a trial takes seconds."""
    refused: set[str] = set()
    while True:
        for step, simpler in _simpler_cases(case):
            if step in refused or case.function not in called(simpler.parts):
                continue
            if fails(simpler):
                case = simpler
                break
            refused.add(step)
        else:
            return case


def _simpler_cases(case: Case) -> Iterator[tuple[str, Case]]:
    parts = case.parts
    if len(parts) > 1:
        for part in parts:
            yield f"only {part}", replace(case, parts=(part,))
        for part in parts if len(parts) > 2 else ():
            yield f"no {part}", replace(case, parts=tuple(p for p in parts if p is not part))
    for index, part in enumerate(parts):
        for step, simpler in _simpler_parts(part, case.function):
            changed = (*parts[:index], simpler, *parts[index + 1 :])
            yield f"{step} in {index} of {len(parts)}", replace(case, parts=changed)


def _simpler_parts(part: Part, function: str) -> Iterator[tuple[str, Part]]:
    for choice, drawn in part.reached().items():
        plainest = next(iter(part.GRAMMAR[choice]))
        if choice in part.SIMPLIFIABLE and part.choices[choice] != plainest and drawn.weight:
            yield choice, replace(part, choices={**part.choices, choice: plainest})
    yield from part.plainer(function)
