import pytest

from simspt.errors import InputError
from simspt.formats.extrap import is_extrap, read_extrap

HEAD = "PARAMETER p\nPOINTS 1 2\n"


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        path = tmp_path / "input.txt"
        path.write_text(text)
        assert is_extrap(path)
        return read_extrap(path)

    return read_text


@pytest.mark.parametrize(
    "head",
    [
        "PARAMETER p n\nPOINTS (1 10) (2 20)\n",
        "# note\n\nPARAMETER p\nPARAMETER n\nPOINTS ( 1 10 )\nPOINTS\t(2 2e1)\n",
        "PARAMETER p n\r\nPOINTS ((1) (10)) ((2) (20))\r\n",
    ],
)
def test_every_spelling_of_points(read, head):
    experiment = read(head + "REGION main->solve\nDATA 1 2\nDATA 3")
    assert (experiment.parameters, experiment.points) == (["p", "n"], [[1, 10], [2, 20]])
    assert experiment.data == {"": {"main->solve": [[1, 2], [3]]}}


def test_a_metric_may_come_before_or_after_its_region(read):
    body = "METRIC time\nREGION a\nDATA 1\nDATA 2\nMETRIC bytes\nDATA 3\nDATA 4\n"
    assert read(HEAD + body).data == {"time": {"a": [[1], [2]]}, "bytes": {"a": [[3], [4]]}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD, "no DATA"),
        (HEAD + "DATA 1\n", "line 3: DATA must come after"),
        (HEAD + "REGION a\nDATA 1\n", "DATA for 1 of 2 points"),
        (HEAD + "REGION a\nDATA 1\nDATA 2\nDATA 3\n", "line 6: .* already has DATA"),
        (HEAD + "REGION a\nDATA 1\nDATA 2\nREGION b\n", "'b' has no DATA"),
        (HEAD + "REGION a\nDATA 1,5\n", "line 4: '1,5' is not a number"),
        (HEAD + "REGION a\nDATA nan\n", "not a number"),
        (HEAD + "REGOIN a\n", "line 3: 'REGOIN' is none of"),
        ("PARAMETER p n\nPOINTS 1 2\n", "in brackets"),
        ("PARAMETER p n\nPOINTS (1 2 3)\n", "needs 2 coordinates"),
        ("PARAMETER p p\n", "named twice"),
    ],
)
def test_a_malformed_file_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)
