"""Getting variables past Slurm's --export, without passing any that the user held back.

Whatever --export says, and wherever it is said, Slurm passes on the variables named SLURM_*. So
ours travel under such names too, and a task prolog gives them their own names back. A batch
script has no prolog, so sbatch's list of exports is made longer instead.
"""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

CARRIER = "SLURM_SIMSPT_"

_PROLOG, _USERS_PROLOG = "SLURM_TASK_PROLOG", f"{CARRIER}TASK_PROLOG"
_LISTS = ("SBATCH_EXPORT", "SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV")
_DIRECTIVE = re.compile(r"""^#SBATCH\s(?:[^#\n]*\s)?--export[=\s]\s*["']?([^\s"'#]+)""", re.M)
_LONGEST_HEADER = 1 << 16

# Slurm sets each `export NAME=VALUE` that this prints. It has no PATH, so it uses only built-ins.
_SCRIPT = """\
#!/bin/sh
[ -z "$SLURM_SIMSPT_TASK_PROLOG" ] || "$SLURM_SIMSPT_TASK_PROLOG" || exit
# If the environment came without LD_PRELOAD, the user took it out.
[ "$SIMSPT_SAMPLE_NS" ] && [ -z "$LD_PRELOAD" ] && exit
ours=$SLURM_SIMSPT_LD_PRELOAD
case $LD_PRELOAD in
*"$ours"*) ;;
*san.so*) printf 'export LD_PRELOAD=%s\\n' "$LD_PRELOAD:$ours" ;;
*) printf 'export LD_PRELOAD=%s\\n' "$ours${LD_PRELOAD:+:$LD_PRELOAD}" ;;
esac
"""
_RESTORE = """[ "${{{0}+set}}" ] || printf 'export {0}=%s\\n' "$SLURM_SIMSPT_{0}"\n"""


def task_prolog(env: Mapping[str, str]) -> str:
    """A script that restores `env` and the preloaded libraries in each task of srun."""
    return _SCRIPT + "".join(map(_RESTORE.format, _shell_names(env)))


def carriers(preload: Sequence[Path], env: Mapping[str, str], prolog: Path) -> dict[str, str]:
    """The variables that make srun run `prolog`, and those that it reads."""
    # Where an outer simspt has set the prolog, it has also saved the user's.
    users_prolog = os.environ.get(_USERS_PROLOG, os.environ.get(_PROLOG, ""))
    return {
        **{CARRIER + name: env[name] for name in _shell_names(env)},
        f"{CARRIER}LD_PRELOAD": ":".join(map(str, preload)),
        _USERS_PROLOG: users_prolog,
        _PROLOG: str(prolog),
    }


def with_exports(
    command: Sequence[str], environment: Mapping[str, str], names: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """`command` and its `environment`, with `names` added to each list of exports in them."""
    words, variables = list(command), dict(environment)
    if not names:
        return words, variables
    start = next((i for i, word in enumerate(words) if Path(word).name == "sbatch"), len(words))
    for index in range(start + 1, len(words)):
        option, _, listed = words[index].partition("=")
        if option == "--export" and listed:
            words[index] = f"--export={_longer(listed, names)}"
        elif words[index - 1] == "--export":
            words[index] = _longer(words[index], names)
        elif header := _script_header(words[index]):
            if directives := _DIRECTIVE.findall(header):
                variables.setdefault("SBATCH_EXPORT", directives[-1])
            break  # The other words are the script's own.
    return words, variables | {n: _longer(variables[n], names) for n in _LISTS if variables.get(n)}


def _longer(listed: str, names: Sequence[str]) -> str:
    if listed.upper() == "ALL":
        return listed
    return ",".join(names if listed.upper() in ("NONE", "NIL") else [listed, *names])


def _script_header(word: str) -> str:
    """The comments that a batch script begins with, after which sbatch reads no directive."""
    with suppress(OSError):
        if Path(word).is_file():
            with Path(word).open(errors="replace") as file:
                header = re.match(r"#!.*\n(?:[ \t]*(?:#.*)?\n)*", file.read(_LONGEST_HEADER))
            return header[0] if header else ""
    return ""


def _shell_names(env: Mapping[str, str]) -> list[str]:
    return sorted(name for name in env if name.isascii() and name.isidentifier())
