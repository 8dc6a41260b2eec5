"""The compiled part of the GOAL reader: lines become rows, and labels become indices.

A token is one integer. Numbers, -1 among them, stand for themselves. A word is a hash of its
letters with the sign bit set, which is exact up to eight letters.
"""

from simspt.arrays import Array
from simspt.compiled import inlined, kernel

# The columns of a row. In a dependency, LABEL needs AMOUNT.
VERB, LINE, LABEL, AMOUNT, PEER, TAG, CPU, NIC = range(8)
ROW_WIDTH = 8

CALC, SEND, RECV, REQUIRES, IREQUIRES, NUM_RANKS, OPEN, CLOSE = range(8)
# What is wrong with a line takes the place of its verb.
MALFORMED, OUTSIDE_BLOCK, LEFT_OPEN, WRONG_RANK, REPEATED_LABEL, UNKNOWN_LABEL = range(8, 14)

# What carries over from one chunk to the next.
IN_COMMENT, IN_BLOCK, BLOCKS, OPS, FIRST_OP, LABELS = range(6)
STATE_WIDTH = 6

MAX_TOKENS = 16  # The longest statement has 13.
_MAX_DIGITS = 18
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
_TAB, _NEWLINE, _RETURN, _SPACE, _STAR, _MINUS, _SLASH, _UNDERSCORE = b"\t\n\r *-/_"
_ZERO, _ONE, _NINE, _LOWER_A, _LOWER_Z, _COLON_SIGN, _LEFT_BRACE, _RIGHT_BRACE = b"019az:{}"


@inlined
def _is_letter(byte: int) -> bool:
    return _LOWER_A <= (byte | 0x20) <= _LOWER_Z


@kernel
def scan(text: Array, line: int, state: Array, tokens: Array, rows: Array) -> int:
    """Fill one row for each statement, and count them. `text` ends with a newline."""
    at = count = filled = 0
    in_comment = state[IN_COMMENT]
    while at < len(text):
        byte, at = text[at], at + 1
        token = _JUNK
        if byte == _NEWLINE:
            if count:
                rows[filled, VERB] = _statement(tokens, count, rows, filled)
                rows[filled, LINE] = line
                filled += 1
            count, line = 0, line + 1
            continue
        if in_comment:
            if byte == _STAR and text[at] == _SLASH:
                in_comment, at = 0, at + 1
            continue
        if byte == _SPACE or byte == _TAB or byte == _RETURN:  # noqa: SIM109
            continue
        if _is_letter(byte):
            token, byte = 0 + byte, text[at]
            while _ZERO <= byte <= _NINE or _is_letter(byte) or byte == _UNDERSCORE:
                token, at = token * _WORD_BASE + byte, at + 1
                byte = text[at]
            token = token & _WORD_MASK | _WORD_BIT
        elif _ZERO <= byte <= _NINE:
            token, first = byte - _ZERO, at
            while _ZERO <= text[at] <= _NINE:
                token, at = token * 10 + (text[at] - _ZERO), at + 1
            token = token if at - first < _MAX_DIGITS else _JUNK
        elif byte == _COLON_SIGN:
            token = _COLON
        elif byte == _MINUS and text[at] == _ONE:
            token, at = -1, at + 1
        elif byte == _LEFT_BRACE:
            token = _OPEN
        elif byte == _RIGHT_BRACE:
            token = _CLOSE
        elif byte == _SLASH and text[at] == _STAR:
            in_comment, at = line, at + 1
            continue
        elif byte == _SLASH and text[at] == _SLASH:
            while text[at] != _NEWLINE:
                at += 1
            continue
        if count < MAX_TOKENS:
            tokens[count], count = token, count + 1
    state[IN_COMMENT] = in_comment
    return filled


@inlined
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


@inlined
def _slot(labels: Array, label: int, first_op: int) -> int:
    """Where `label` is or belongs in a hash table. The entries of earlier blocks count as free."""
    mask = len(labels) - 1
    slot = ((label * 0x5851F42D4C957F2D) >> 32) & mask
    while labels[slot, 1] >= first_op and labels[slot, 0] != label:
        slot = (slot + 1) & mask
    return slot


@kernel
def link(rows: Array, state: Array, labels: Array) -> int:
    """Check the blocks, and turn labels into indices. Returns the first bad row, or -1.

    Afterwards an operation's LABEL is its rank.
    """
    for row in range(len(rows)):
        verb, first_op = rows[row, VERB], state[FIRST_OP]
        if verb == OPEN or verb == NUM_RANKS:  # noqa: SIM109
            if state[IN_BLOCK]:
                verb = LEFT_OPEN
            elif verb == NUM_RANKS:
                verb = MALFORMED
            elif rows[row, AMOUNT] != state[BLOCKS]:
                verb = WRONG_RANK
            else:
                state[IN_BLOCK], state[FIRST_OP], state[LABELS] = 1, state[OPS], 0
        elif verb != MALFORMED and not state[IN_BLOCK]:
            verb = OUTSIDE_BLOCK
        elif verb == CLOSE:
            state[IN_BLOCK], state[BLOCKS] = 0, state[BLOCKS] + 1
        elif verb <= RECV:
            if rows[row, LABEL]:
                slot = _slot(labels, rows[row, LABEL], first_op)
                verb = REPEATED_LABEL if labels[slot, 1] >= first_op else verb
                labels[slot, 0], labels[slot, 1] = rows[row, LABEL], state[OPS]
                state[LABELS] += 1
            rows[row, LABEL], state[OPS] = state[BLOCKS], state[OPS] + 1
        elif verb <= IREQUIRES:
            for column in range(LABEL, AMOUNT + 1):
                op = labels[_slot(labels, rows[row, column], first_op), 1]
                rows[row, column] = op if op >= first_op else -1
                verb = verb if op >= first_op else UNKNOWN_LABEL
        if verb >= MALFORMED:
            rows[row, VERB] = verb
            return row
    return -1


@kernel
def rehash(labels: Array, larger: Array, first_op: int) -> None:
    for old in range(len(labels)):
        if labels[old, 1] >= first_op:
            slot = _slot(larger, labels[old, 0], first_op)
            larger[slot, 0], larger[slot, 1] = labels[old, 0], labels[old, 1]
