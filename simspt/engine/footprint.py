"""What each step of a replay adds to memory, so that one that cannot fit is refused beforehand.

The figures are bytes. They were measured on schedules, recordings and models, and lean low.
"""

from simspt.graph.graph import Graph
from simspt.memory import reserve
from simspt.text import counted

_SCHEDULE_LOOP_AN_ACTIVITY = 36
_NETWORK_AN_OPERATION, _NETWORK_A_MESSAGE, _NETWORK_A_MEMBER = 170, 230, 60
_PASS_A_TASK = 60
_RESPONSE_A_NUMBER = 24  # It is held in parts, joined and sorted.


def reserve_replay(graph: Graph) -> None:
    """The least that any analysis needs. A schedule may be replayed without a network."""
    if graph.ordered:
        reserve_network(graph)
    else:
        reserve(_SCHEDULE_LOOP_AN_ACTIVITY * (len(graph.ops) + len(graph.sends)), _work(graph))


def reserve_network(graph: Graph) -> None:
    """Lowering, and one event loop."""
    size = _NETWORK_AN_OPERATION * len(graph.ops) + _NETWORK_A_MESSAGE * len(graph.sends)
    reserve(size + _NETWORK_A_MEMBER * len(graph.members), _work(graph))


def reserve_pass(tasks: int) -> None:
    """A network made of its draft, or a timeline or a tape made of a network."""
    reserve(_PASS_A_TASK * tasks, f"A replay of {counted(tasks, 'step')}")


def reserve_responses(scenarios: int, numbers: int) -> None:
    work = f"Keeping {counted(numbers, 'result')} for each of {counted(scenarios, 'scenario')}"
    reserve(_RESPONSE_A_NUMBER * scenarios * numbers, work, "Ask for fewer")


def _work(graph: Graph) -> str:
    return f"Replaying {counted(len(graph.ops), 'operation')}"
