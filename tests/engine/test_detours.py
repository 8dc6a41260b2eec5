import pytest

from simspt.engine.cost.noise import read_detours
from simspt.support.errors import InputError


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "noise").write_text(text)
        return read_detours(tmp_path / "noise")

    return read


@pytest.mark.parametrize(
    "text",
    [
        "1000000 2500\n3000000\t500\n",
        "1 ms 2.5 us\n0:00:00.003, 500\n",
        "# detour start, length of detour\n1e6,2500\n3e6,500\n",
        "start,length\n1e6,2500\n3e6,500\n",
        "# start(ms) length(us)\n1 2.5\n3 0.5\n",
        "Start (ms)   Duration [us]\n1 2.5\n3 500ns\n",
        'Noise on node 7\ncpu;duration_us;start time in s\n0;"2.5";0.001\n0;0.5;0.003\n;;\n',
    ],
)
def test_every_form_gives_the_same_detours(read, text):
    detours = read(text)
    assert detours.length == pytest.approx([2500, 500])
    assert detours.position == pytest.approx([0, 1_997_500])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,5\n#REF!,5\n100,5\n200,5\n", "line 2: #REF! is a spreadsheet's error"),
        ("0;1.500\n9000;25\n", "line 1: 1.500 is ambiguous"),
        ("0;1,5\n9000;25\n", "decimal point"),
        ("start (cycles),length (cycles)\n0,5\n100,5\n", "no unit of time"),
        ("0 1:30\n9h 1s\n", "line 1: The time 1:30 is ambiguous"),
        ("1.7e18 1e4\n1.7000000002e18 1e4\n1.7000000001e18 1e4\n", "line 3: .* before the last"),
    ],
)
def test_nothing_is_guessed(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)
