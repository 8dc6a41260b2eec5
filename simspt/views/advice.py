"""What to type about a caveat or an error. The layers below say what is so, and name no flag."""

from simspt.support.errors import Topic

# One that begins with a comma goes on with the sentence.
_ADVICE = {
    Topic.ESTIMATED_MACHINE: "For a measured one, give the file from simspt calibrate to "
    "--source-machine.",
    Topic.NOMINAL_NETWORK: "Name the real one with --source-machine.",
    Topic.NO_ORDER: ", so --order recorded has nothing to keep.",
    Topic.NO_NOISE: "Add --noise, as in --noise normal:5%.",
    Topic.NO_VISITS: "Write that as in --speedup SITE=-20%.",
    Topic.SIZE: "Choose a part of the run with --window START:END.",
}


def advised(problem: object) -> str:
    text, advice = str(problem), _ADVICE.get(getattr(problem, "topic", Topic.RUN), "")
    if option := getattr(problem, "option", None):
        text = f"--{option.replace('_', '-')}: {text}"
    if advice.startswith(","):
        return text.removesuffix(".") + advice
    return f"{text} {advice}" if advice else text
