/* Working out a caller's registers from a frame's rules. Signal frames, stubs and functions that
 * realign the stack need DWARF's expressions (DWARF 5, section 2.5). */
#include "frames.h"

enum operation {
    DEREF = 0x06, CONST1U = 0x08, CONST8S = 0x0f, CONSTU, CONSTS, DUP, DROP, SWAP = 0x16,
    AND = 0x1a, MINUS = 0x1c, MUL = 0x1e, OR = 0x21, PLUS, PLUS_UCONST, SHL, SHR, GE = 0x2a,
    LIT0 = 0x30, LIT31 = 0x4f, BREG0 = 0x70,
};

enum { MOST_VALUES = 8 };

uint64_t simspt_read_leb(const uint8_t **at, bool is_signed)
{
    uint64_t value = 0;
    int shift = 0;
    uint8_t byte;
    do {
        byte = *(*at)++;
        value |= (uint64_t)(byte & 0x7f) << shift;
        shift += 7;
    } while (byte & 0x80 && shift < 64);
    return is_signed && byte & 0x40 && shift < 64 ? value | UINT64_MAX << shift : value;
}

__attribute__((no_sanitize("address")))
uint64_t simspt_read_fixed(const uint8_t **at, int bytes, bool is_signed)
{
    uint64_t value = 0;
    for (int i = 0; i < bytes; i++) value |= (uint64_t)(*at)[i] << 8 * i;
    *at += bytes;
    bool is_negative = is_signed && bytes && bytes < 8 && value >> (8 * bytes - 1);
    return is_negative ? value | UINT64_MAX << 8 * bytes : value;
}

static bool combine(enum operation code, uintptr_t *left, uintptr_t right)
{
    switch (code) {
    case AND: *left &= right; return true;
    case OR: *left |= right; return true;
    case PLUS: *left += right; return true;
    case MINUS: *left -= right; return true;
    case MUL: *left *= right; return true;
    case SHL: *left <<= right % 64; return true;
    case SHR: *left >>= right % 64; return true;
    case GE: *left = (intptr_t)*left >= (intptr_t)right; return true;
    case DROP: return true;
    default: return false;
    }
}

/* `value` is on the stack to begin with, and gets the result. */
static bool evaluate(const uint8_t *at, const struct registers *registers, struct readable *known,
                     uintptr_t *value)
{
    uintptr_t stack[MOST_VALUES] = {*value}, *top = stack;
    uint64_t length = simspt_read_leb(&at, false);
    for (const uint8_t *end = at + length; at < end;) {
        enum operation code = *at++;
        if (top == stack + MOST_VALUES - 1) return false;
        if (LIT0 <= code && code <= LIT31) {
            *++top = code - LIT0;
        } else if (BREG0 <= code && code < BREG0 + REGISTERS) {
            *++top = registers->at[code - BREG0] + simspt_read_leb(&at, true);
        } else if (CONST1U <= code && code <= CONST8S) {
            *++top = simspt_read_fixed(&at, 1 << (code - CONST1U) / 2, code & 1);
        } else if (code == CONSTU || code == CONSTS) {
            *++top = simspt_read_leb(&at, code == CONSTS);
        } else if (code == PLUS_UCONST) {
            *top += simspt_read_leb(&at, false);
        } else if (code == DUP) {
            top[1] = *top, top++;
        } else if (code == DEREF) {
            if (!simspt_read_word(known, *top, top)) return false;
        } else if (code == SWAP && top > stack) {
            top[1] = *top, *top = top[-1], top[-1] = top[1];
        } else if (top == stack || !combine(code, top - 1, *top)) {
            return false;
        } else {
            top--;
        }
    }
    *value = *top;
    return true;
}

bool simspt_apply_rules(const struct frame_rules *rules, struct registers *registers,
                        struct readable *known)
{
    const struct registers inner = *registers;
    uintptr_t base = inner.at[rules->base_register] + (uintptr_t)rules->base.value;
    if (rules->base.how == IS_EXPRESSION
        && !evaluate(rules->entry + rules->base.value, &inner, known, &base))
        return false;
    registers->at[DWARF_SP] = base;
    for (int number = 0; number < REGISTERS; number++) {
        struct frame_rule rule = rules->saved[number];
        uintptr_t value = base;
        bool is_known = true;
        if (rule.how == UNCHANGED) continue;
        if (rule.how == AT_OFFSET || rule.how == IS_OFFSET) value += (uintptr_t)rule.value;
        else if (rule.how == LOST) is_known = false;
        else if (rule.how == IN_REGISTER) value = inner.at[(unsigned)rule.value % REGISTERS];
        else is_known = evaluate(rules->entry + rule.value, &inner, known, &value);
        if (is_known && (rule.how == AT_OFFSET || rule.how == AT_EXPRESSION))
            is_known = simspt_read_word(known, value, &value);
        registers->at[number] = is_known ? value : 0;
    }
    return true;
}
