import json

import pytest

from simspt.support.errors import InputError
from simspt.support.reading import MAX_NESTING, decode, parse_nested, read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["é", "résolution,5 µs\r\n“Größe” €\n"])
def test_the_documented_encodings_give_the_same_text(text, encoding):
    assert decode(text.encode(encoding)) == text


def test_an_endless_file_is_refused_at_the_limit():
    with pytest.raises(InputError, match="over the limit of 1 MiB for a placement"):
        read_text("/dev/zero", "a placement", 2**20)


@pytest.mark.parametrize("depth", [MAX_NESTING + 1, 100_000])
def test_nesting_past_the_limit_is_bad_input(depth):
    assert parse_nested(json.loads, "[" * MAX_NESTING + "1" + "]" * MAX_NESTING, "f")
    with pytest.raises(InputError, match="limit of 64 levels"):
        parse_nested(json.loads, "[" * depth + "]" * depth, "f")
