"""The what-if options, declared once for all the commands that take them."""

import inspect
from collections.abc import Callable
from typing import Any

from simspt.cli import options

Keywords = dict[str, Any]


def _keywords(
    *,
    delay: options.Delay = None,
    speedup: options.Speedup = None,
    set_: options.Set = None,
    machine: options.Machine = None,
    source_machine: options.SourceMachine = None,
    loggops: options.Loggops = None,
    window: options.Window = "mpi",
    order: options.Order = "auto",
    engine: options.Engine = "auto",
    noise: options.Noise = None,
    samples: options.Samples = None,
    seed: options.Seed = 0,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
) -> Keywords:
    given = locals()
    worded = [given.pop(name) for name in ("delay", "speedup", "set_", "machine")]
    return {**given, "what_if": options.what_if(*worded)}


def takes_what_if(command: Callable[..., None]) -> Callable[..., None]:
    """Put the what-if options in place of the command's parameter `shared`.

    It gets them there as keywords for its Python function. One that it declares itself is its own.
    """
    own = dict(inspect.signature(command, eval_str=True).parameters)
    del own["shared"]
    added = [p for p in inspect.signature(_keywords).parameters.values() if p.name not in own]

    def expanded(**given: Any) -> None:
        keywords = _keywords(**{option.name: given.pop(option.name) for option in added})
        command(**given, shared={name: keywords[name] for name in keywords.keys() - own.keys()})

    last = [own.pop(name) for name in ("as_json", "csv", "plot") if name in own]
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own.values(), *added, *last)]
    expanded.__doc__ = command.__doc__
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return expanded
