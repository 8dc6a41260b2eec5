"""The compiled part of the GOAL reader: lines become rows, and labels become indices.

A token is one integer. Numbers, -1 among them, stand for themselves. A word is a hash of its
letters with the sign bit set, which is exact up to eight letters.
"""

import numpy as np

from simspt.kernels.jit import hot_kernel, step
from simspt.support.arrays import Array

# The columns of a row. In a dependency, LABEL needs AMOUNT.
VERB, LINE, LABEL, AMOUNT, PEER, TAG, CPU, NIC = range(8)
ROW_WIDTH = 8

CALC, SEND, RECV, REQUIRES, IREQUIRES, NUM_RANKS, OPEN, CLOSE = range(8)
# What is wrong with a line takes the place of its verb.
MALFORMED, OUTSIDE_BLOCK, LEFT_OPEN, WRONG_RANK, EXTRA_RANK, REPEATED_LABEL = range(8, 14)
UNKNOWN_FIRST, UNKNOWN_SECOND, NO_SUCH_PEER, BAD_TAG, BAD_UNIT = range(14, 19)
_FINE = -1

# The tables that `link` fills, with their columns.
OP_TABLE, SEND_TABLE, RECV_TABLE, EDGE_TABLE = range(4)
COLUMNS = (
    ("thread", "site", "work", "line", "cpu", "nic"),
    ("post", "dest", "tag", "size"),
    ("post", "source", "tag"),
    ("source", "target", "on_start"),
)

MAX_TAG = 2**32 - 2  # LogGOPSim's tags are unsigned. Those from 2**31 are stored as negative.
FIRST_COLLECTIVE_TAG = 1_000_000  # By the custom of Schedgen.
MAX_UNIT = 2**15 - 1

# What carries over from one chunk to the next.
RANKS, IN_BLOCK, BLOCKS, OPS, FIRST_OP, LABELS = range(6)
STATE_WIDTH = 6

MAX_TOKENS = 16  # The longest statement has 13.
_MAX_DIGITS = 18
_PROBE_STRIDE = 67  # Odd, to reach every slot, and longer than a run of neighbours.
_WORD_BASE, _WORD_MASK, _WORD_BIT = 131, 2**62 - 1, -(2**63)


def _word(text: str) -> int:
    value = 0
    for letter in text.encode():
        value = value * _WORD_BASE + letter
    return value & _WORD_MASK | _WORD_BIT


_CALC, _SEND, _RECV, _RANK, _NUM_RANKS = map(_word, ("calc", "send", "recv", "rank", "num_ranks"))
_REQUIRES, _IREQUIRES, _BYTES, _TO, _FROM = map(_word, ("requires", "irequires", "b", "to", "from"))
_TAG, _CPU, _NIC = map(_word, ("tag", "cpu", "nic"))
_LAST_WORD = _WORD_BIT + _WORD_MASK
_COLON, _OPEN, _CLOSE, _JUNK = -2, -3, -4, -5
_TAB, _NEWLINE, _RETURN, _SPACE, _STAR, _MINUS, _SLASH = b"\t\n\r *-/"
_ZERO, _ONE, _NINE, _LOWER_A, _LOWER_Z, _COLON_SIGN, _LEFT_BRACE, _RIGHT_BRACE = b"019az:{}"
_IN_WORD = np.array([bytes([byte]).isalnum() or byte == ord("_") for byte in range(256)])


@step
def _byte(text: Array, at: int) -> int:
    """An unsigned index spares the test for a negative one."""
    return int(text[np.uint64(at)])


@step
def _is_letter(byte: int) -> bool:
    return _LOWER_A <= (byte | 0x20) <= _LOWER_Z


@hot_kernel
def scan(text: Array, line: int, in_comment: int, tokens: Array, rows: Array) -> tuple[int, int]:
    """Fill one row for each statement. Returns their count, and the line of any open comment."""
    at = count = filled = 0
    while at < len(text):
        byte, at = _byte(text, at), at + 1
        token = _JUNK
        if byte == _NEWLINE:
            if count:
                rows[filled, VERB] = _statement(tokens, count, rows, filled)
                rows[filled, LINE] = line
                filled += 1
            count, line = 0, line + 1
            continue
        if in_comment:
            if byte == _STAR and _byte(text, at) == _SLASH:
                in_comment, at = 0, at + 1
            continue
        if byte == _SPACE or byte == _TAB or byte == _RETURN:  # noqa: SIM109
            continue
        if _is_letter(byte):
            token, byte = byte, _byte(text, at)
            while _IN_WORD[byte]:
                token, at = token * _WORD_BASE + byte, at + 1
                byte = _byte(text, at)
            token = token & _WORD_MASK | _WORD_BIT
        elif _ZERO <= byte <= _NINE:
            token, first = byte - _ZERO, at
            while _ZERO <= _byte(text, at) <= _NINE:
                token, at = token * 10 + (_byte(text, at) - _ZERO), at + 1
            token = token if at - first < _MAX_DIGITS else _JUNK
        elif byte == _COLON_SIGN:
            token = _COLON
        elif byte == _MINUS and _byte(text, at) == _ONE:
            token, at = -1, at + 1
        elif byte == _LEFT_BRACE:
            token = _OPEN
        elif byte == _RIGHT_BRACE:
            token = _CLOSE
        elif byte == _SLASH and _byte(text, at) == _STAR:
            in_comment, at = line, at + 1
            continue
        elif byte == _SLASH and _byte(text, at) == _SLASH:
            while _byte(text, at) != _NEWLINE:
                at += 1
            continue
        if count < MAX_TOKENS:
            tokens[np.uint64(count)], count = token, count + 1
        at += _byte(text, at) == _SPACE  # Spares most tokens a turn of the loop.
    return filled, in_comment


@step
def _statement(tokens: Array, count: int, rows: Array, row: int) -> int:
    """Fill `row` from one line's tokens, and return its verb."""
    first, second = tokens[0], tokens[1]
    rows[row, LABEL] = rows[row, TAG] = rows[row, CPU] = rows[row, NIC] = 0
    verb, at = MALFORMED, 0
    if count == 3 and (second == _REQUIRES or second == _IREQUIRES):  # noqa: SIM109
        rows[row, LABEL], rows[row, AMOUNT] = first, tokens[2]
        if first <= _LAST_WORD and tokens[2] <= _LAST_WORD:
            verb, at = REQUIRES if second == _REQUIRES else IREQUIRES, 3
    elif first == _CLOSE:
        verb, at = CLOSE, 1
    elif first == _RANK and tokens[2] == _OPEN and second >= 0:
        verb, at, rows[row, AMOUNT] = OPEN, 3, second
    elif first == _NUM_RANKS and second >= 0:
        verb, at, rows[row, AMOUNT] = NUM_RANKS, 2, second
    else:
        if second == _COLON and first <= _LAST_WORD:
            rows[row, LABEL], at = first, 2
        word, amount, link, peer = tokens[at], tokens[at + 1], tokens[at + 3], tokens[at + 4]
        rows[row, AMOUNT], rows[row, PEER] = amount, peer
        if word == _CALC and amount >= 0:
            verb, at = CALC, at + 2
        elif amount >= 0 and tokens[at + 2] == _BYTES:
            if word == _SEND and link == _TO and peer >= 0:
                verb, at = SEND, at + 5
            elif word == _RECV and link == _FROM and peer >= -1:
                verb, at = RECV, at + 5
        if verb != CALC and at < count and tokens[at] == _TAG and tokens[at + 1] >= -1:
            rows[row, TAG], at = tokens[at + 1], at + 2
        if at < count and tokens[at] == _CPU and tokens[at + 1] >= 0:
            rows[row, CPU], at = tokens[at + 1], at + 2
        if verb != CALC and at < count and tokens[at] == _NIC and tokens[at + 1] >= 0:
            rows[row, NIC], at = tokens[at + 1], at + 2
    # A short line may have matched the tokens of an earlier one, but then `at` passed its end.
    return verb if at == count else MALFORMED


@step
def _slot(labels: Array, label: int, first_op: int) -> int:
    """Where `label` is or belongs in a hash table. The entries of earlier blocks count as free."""
    mask = len(labels) - 1
    # Labels that differ only in their last digit are used together, so they stay neighbours.
    slot = ((((label >> 6) * 0x5851F42D4C957F2D) >> 32) + (label & 63)) & mask
    while labels[slot, 1] >= first_op and labels[slot, 0] != label:
        slot = (slot + _PROBE_STRIDE) & mask
    return slot


@hot_kernel
def link(rows: Array, state: Array, labels: Array, out: Array, filled: Array) -> tuple[int, int]:
    """Check the rows and deal them into `out[table, column]`. Returns the first bad one and why."""
    for row in range(len(rows)):
        verb = rows[row, VERB]
        if verb == MALFORMED or (verb == NUM_RANKS and not state[IN_BLOCK]):
            fault = MALFORMED
        elif verb >= NUM_RANKS:
            fault = _open_or_close(verb, rows[row, AMOUNT], state)
        elif not state[IN_BLOCK]:
            fault = OUTSIDE_BLOCK
        elif verb <= RECV:
            fault = _add_op(rows, row, state, labels, out, filled)
        else:
            fault = _add_edge(rows, row, state[FIRST_OP], labels, out, filled)
        if fault != _FINE:
            return row, fault
    return -1, _FINE


@step
def _open_or_close(verb: int, rank: int, state: Array) -> int:
    if verb == CLOSE:
        if not state[IN_BLOCK]:
            return OUTSIDE_BLOCK
        state[IN_BLOCK], state[BLOCKS] = 0, state[BLOCKS] + 1
        return _FINE
    if state[IN_BLOCK]:
        return LEFT_OPEN
    if rank >= state[RANKS]:
        return EXTRA_RANK
    state[IN_BLOCK], state[FIRST_OP], state[LABELS] = 1, state[OPS], 0
    return _FINE if rank == state[BLOCKS] else WRONG_RANK


@step
def _add_op(rows: Array, row: int, state: Array, labels: Array, out: Array, filled: Array) -> int:
    verb, amount, tag, op = rows[row, VERB], rows[row, AMOUNT], rows[row, TAG], state[OPS]
    if rows[row, LABEL]:
        slot = _slot(labels, rows[row, LABEL], state[FIRST_OP])
        if labels[slot, 1] >= state[FIRST_OP]:
            return REPEATED_LABEL
        labels[slot, 0], labels[slot, 1], state[LABELS] = rows[row, LABEL], op, state[LABELS] + 1
    at = filled[OP_TABLE]
    out[OP_TABLE, 0, at], out[OP_TABLE, 1, at] = state[BLOCKS], verb
    out[OP_TABLE, 2, at], out[OP_TABLE, 3, at] = amount * (verb == CALC), rows[row, LINE]
    out[OP_TABLE, 4, at], out[OP_TABLE, 5, at] = rows[row, CPU], rows[row, NIC]
    filled[OP_TABLE], state[OPS] = at + 1, op + 1
    if verb != CALC:
        table = SEND_TABLE if verb == SEND else RECV_TABLE
        at, filled[table] = filled[table], filled[table] + 1
        out[table, 0, at], out[table, 1, at] = op, rows[row, PEER]
        out[table, 2, at], out[table, 3, at] = tag, amount
        if rows[row, PEER] >= state[RANKS]:
            return NO_SUCH_PEER
        if tag > MAX_TAG or (verb == SEND and tag < 0):
            return BAD_TAG
    return BAD_UNIT if max(rows[row, CPU], rows[row, NIC]) > MAX_UNIT else _FINE


@step
def _add_edge(
    rows: Array, row: int, first_op: int, labels: Array, out: Array, filled: Array
) -> int:
    later = labels[_slot(labels, rows[row, LABEL], first_op), 1]
    earlier = labels[_slot(labels, rows[row, AMOUNT], first_op), 1]
    at, filled[EDGE_TABLE] = filled[EDGE_TABLE], filled[EDGE_TABLE] + 1
    out[EDGE_TABLE, 0, at], out[EDGE_TABLE, 1, at] = earlier, later
    out[EDGE_TABLE, 2, at] = rows[row, VERB] == IREQUIRES
    return UNKNOWN_FIRST if later < first_op else UNKNOWN_SECOND if earlier < first_op else _FINE


@hot_kernel
def rehash(labels: Array, larger: Array, first_op: int) -> None:
    for old in range(len(labels)):
        if labels[old, 1] >= first_op:
            slot = _slot(larger, labels[old, 0], first_op)
            larger[slot, 0], larger[slot, 1] = labels[old, 0], labels[old, 1]
