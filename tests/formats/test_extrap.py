import gzip
import json

import pytest

import simspt
from simspt.formats import extrap
from simspt.formats.extrap import is_extrap, read_extrap
from simspt.support.errors import InputError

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
    assert experiment.parameters == ["p", "n"]
    assert experiment.data == {"": {"main->solve": {(1, 10): [1, 2], (2, 20): [3]}}}


def test_a_metric_may_come_before_or_after_its_region(read):
    body = "METRIC time\nREGION a\nDATA 1\nDATA 2\nMETRIC bytes\nDATA 3\nDATA 4\n"
    assert read(HEAD + body).data == {
        "time": {"a": {(1,): [1], (2,): [2]}},
        "bytes": {"a": {(1,): [3], (2,): [4]}},
    }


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


POINTS = [(p, n) for p in (2, 4, 8) for n in (10, 20, 40)]
REGIONS = {"main->lösen": lambda p, n: n / p, "halo": lambda p, n: p / 8}
ROWS = [
    (region, point, [0.5 * time(*point), 1.5 * time(*point)])
    for region, time in REGIONS.items()
    for point in POINTS
]


def as_text():
    lines = ["PARAMETER p n", "POINTS " + " ".join(f"({p} {n})" for p, n in POINTS), "METRIC time"]
    for region, point, values in ROWS:
        lines += [f"REGION {region}"] * (point == POINTS[0]) + [f"DATA {values[0]} {values[1]}"]
    return "\n".join(lines)


def as_json():
    measurements = {
        name: {"time": [{"point": p, "values": v} for r, p, v in ROWS if r == name]}
        for name in REGIONS
    }
    document = {"measurements": measurements, "parameters": ["p", "n"]}
    return json.dumps(document, indent=1, ensure_ascii=False)


def with_ids():
    """The ids have gaps, and the lists are not in their order."""
    coordinates = [
        [{"parameter_id": 7, "parameter_value": n}, {"parameter_id": 3, "parameter_value": p}]
        for p, n in POINTS
    ]
    ids = {name: 9 - number for number, name in enumerate(REGIONS)}
    document = {
        "callpaths": [{"id": key, "name": name} for name, key in ids.items()],
        "coordinates": [{"id": i, "parameter_value_pairs": c} for i, c in enumerate(coordinates)],
        "measurements": [
            {"callpath_id": ids[r], "coordinate_id": POINTS.index(p), "metric_id": 1, "value": v}
            for r, p, values in ROWS
            for v in values
        ],
        "metrics": [{"id": 1, "name": "time"}],
        "parameters": [{"id": 7, "name": "n"}, {"id": 3, "name": "p"}],
    }
    return json.dumps(document, ensure_ascii=False)


def as_lines():
    """A value is a number or a list, and the parameters come in either order."""
    lines = []
    for region, (p, n), (low, high) in ROWS:
        names = {"callpath": region, "metric": "time"}
        lines += [{"params": {"p": p, "n": n}, "value": low, **names}]
        lines += [{"params": {"n": n, "p": p}, "value": [high], **names}]
    return "\n\n".join(json.dumps(line, ensure_ascii=False) for line in lines)


def as_talpas():
    lines = map(json.loads, filter(None, as_lines().split("\n")))
    renamed = ({"parameters": line.pop("params"), **line} for line in lines)
    pairs = ([json.dumps({k: v}, ensure_ascii=False)[1:-1] for k, v in r.items()] for r in renamed)
    return "\n".join("{" + ";".join(line) + "}" for line in pairs)


@pytest.mark.parametrize("form", [as_text, as_json, with_ids, as_lines, as_talpas])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252", "gzip"])
def test_every_form_holds_the_same_experiment(tmp_path, form, encoding):
    text, path = form().replace("\n", "\r\n"), tmp_path / "input"
    path.write_bytes(gzip.compress(text.encode()) if encoding == "gzip" else text.encode(encoding))
    assert is_extrap(path)
    experiment = read_extrap(path)
    assert experiment.parameters == ["p", "n"]
    expected = {name: {p: v for r, p, v in ROWS if r == name} for name in REGIONS}
    assert experiment.data == {"time": expected}


def test_scale_predicts_from_json_lines(tmp_path):
    (path := tmp_path / "input.jsonl").write_text(as_lines())
    result = simspt.scale(path, at={"p": 64, "n": 640})
    assert result.predictions.predicted_s[0] == pytest.approx(640 / 64 + 64 / 8)


def test_a_region_that_lacks_a_point_is_not_taken_as_zero_there(tmp_path):
    (path := tmp_path / "input.jsonl").write_text("\n".join(as_lines().split("\n\n")[:-2]))
    with pytest.raises(InputError, match="'halo' has no value at p=8, n=40"):
        simspt.scale(path)


LINE = '{"params": {"p": 1}, "value": 2}\n'
NESTED = '{"parameters": ["p"], "measurements": {"a": {"time": [%s]}}}'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LINE + LINE[:20], "line 2: It is not valid JSON"),
        (LINE + LINE.replace('"p"', '"q"'), "line 2: Its params differ"),
        (LINE.replace("2", "NaN"), "'NaN' is not a number"),
        (LINE.replace("2", "true"), "'true' is not a number"),
        (LINE.replace("2", '"1,5"'), "'1,5' is not a number"),
        (LINE.replace("2", "1e300"), "over the limit"),
        (LINE.replace("2", "[]"), "is empty"),
        (LINE.replace("2", "[" * 5000), "nests deeper"),
        (LINE.replace("value", "time"), "'value' is missing"),
        (json.dumps(json.loads(LINE), indent=1), "on a line of its own"),
        (NESTED % "", "no measurements"),
        (NESTED % "3", "must be an object"),
        (NESTED % '{"point": [1, 2], "values": [1]}', "entry 1 of 'time' in 'a': Give its point 1"),
        (NESTED % '{"point": [1], "values": [1], "values": [2]}', "'values' is given twice"),
        (with_ids().replace('"metric_id": 1', '"metric_id": 2'), "measurement 1: .* nothing has"),
        (with_ids().replace('"id": 8, "name"', '"id": 9, "name"'), "callpaths: Two entries"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_json_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_the_limits_hold(read, monkeypatch):
    with pytest.raises(InputError, match="2,000 points"):
        read("".join(LINE.replace("1", str(p)) for p in range(2001)))
    monkeypatch.setattr(extrap, "MOST_BYTES", 1024)
    with pytest.raises(InputError, match="over the limit of 1 KiB"):
        read(LINE * 100)


def test_a_workflow_is_not_taken_for_an_experiment(tmp_path):
    (path := tmp_path / "flow.json").write_text('{"workflow": {"tasks": [{"params": {}}]}}')
    assert not is_extrap(path)
