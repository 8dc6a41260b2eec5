/* Reading .eh_frame, which stripping leaves in place. DWARF 5, section 6.4, defines the rules, and
 * the Linux Standard Base the index and the encodings. */
#include "frames.h"

enum { MOST_REMEMBERED = 4, RELATIVE_TO_ITSELF = 0x10 };

enum instruction {
    NOP, SET_LOC, ADVANCE_LOC1, ADVANCE_LOC2, ADVANCE_LOC4, OFFSET_EXTENDED, RESTORE_EXTENDED,
    UNDEFINED, SAME_VALUE, REGISTER, REMEMBER_STATE, RESTORE_STATE, DEF_CFA, DEF_CFA_REGISTER,
    DEF_CFA_OFFSET, DEF_CFA_EXPRESSION, EXPRESSION, OFFSET_EXTENDED_SF, DEF_CFA_SF,
    DEF_CFA_OFFSET_SF, VAL_OFFSET, VAL_OFFSET_SF, VAL_EXPRESSION, GNU_ARGS_SIZE = 0x2e,
    ADVANCE_LOC = 0x40, OFFSET = 0x80, RESTORE = 0xc0, /* These hold an operand in six bits. */
};

/* What the entries of many functions share. */
struct common_entry {
    const uint8_t *instructions, *end;
    uint64_t code_unit;
    int64_t data_unit;
    uint8_t encoding;
    bool has_augmentation, is_signal;
};

static uintptr_t read_pointer(const uint8_t **at, uint8_t encoding)
{
    uintptr_t base = (encoding & 0x70) == RELATIVE_TO_ITSELF ? (uintptr_t)*at : 0;
    int format = encoding & 7;
    bool is_signed = encoding & 8;
    if (format == 1) return base + simspt_read_leb(at, is_signed);
    return base + simspt_read_fixed(at, format == 2 ? 2 : format == 3 ? 4 : 8, is_signed);
}

static int32_t read_int(const uint8_t *at) { return (int32_t)simspt_read_fixed(&at, 4, true); }

/* That of the last function which begins at or before `address`. */
static const uint8_t *find_entry(const uint8_t *index, uintptr_t address)
{
    enum { USUAL_HEAD = 0x3b031b01, PAIR_BYTES = 8 }; /* Version 1, with 32-bit offsets. */
    if (read_int(index) != USUAL_HEAD) return NULL;
    const uint8_t *pairs = index + 12;
    intptr_t wanted = (intptr_t)(address - (uintptr_t)index);
    size_t low = 0, high = (uint32_t)read_int(index + 8);
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (read_int(pairs + PAIR_BYTES * middle) <= wanted) low = middle + 1;
        else high = middle;
    }
    return low ? index + read_int(pairs + PAIR_BYTES * low - 4) : NULL;
}

static bool read_common_entry(const uint8_t *at, struct common_entry *common)
{
    if (read_int(at) <= 0 || read_int(at + 4)) return false;
    *common = (struct common_entry){.end = at + 4 + read_int(at)};
    const uint8_t *letter = at + 9;
    for (at = letter; *at++;) continue;
    common->code_unit = simspt_read_leb(&at, false);
    common->data_unit = (int64_t)simspt_read_leb(&at, true);
    if (*at++ != DWARF_PC) return false;
    common->instructions = at;
    if (*letter != 'z') return !*letter;
    common->has_augmentation = true;
    uint64_t length = simspt_read_leb(&at, false);
    common->instructions = at + length;
    while (*++letter) {
        if (*letter == 'S') common->is_signal = true;
        else if (*letter == 'R') common->encoding = *at++;
        else if (*letter == 'L') at++;
        else if (*letter == 'P') at++, read_pointer(&at, at[-1]);
        else return false;
    }
    return true;
}

struct interpreter {
    const struct common_entry *common;
    struct frame_rules *rules, initial, remembered[MOST_REMEMBERED];
    int depth;
    const uint8_t *at;
    uintptr_t location;
};

static uint64_t operand(struct interpreter *run) { return simspt_read_leb(&run->at, false); }

static int32_t scaled_operand(struct interpreter *run, bool is_signed)
{
    return (int32_t)(simspt_read_leb(&run->at, is_signed) * (uint64_t)run->common->data_unit);
}

static int32_t expression_operand(struct interpreter *run)
{
    int32_t place = (int32_t)(run->at - run->rules->entry);
    uint64_t length = operand(run);
    run->at += length;
    return place;
}

static bool set_saved(struct interpreter *run, enum instruction code, uint64_t number)
{
    struct frame_rule rule = {UNCHANGED};
    switch (code) {
    case OFFSET: case OFFSET_EXTENDED: case OFFSET_EXTENDED_SF:
        rule = (struct frame_rule){AT_OFFSET, scaled_operand(run, code == OFFSET_EXTENDED_SF)};
        break;
    case VAL_OFFSET: case VAL_OFFSET_SF:
        rule = (struct frame_rule){IS_OFFSET, scaled_operand(run, code == VAL_OFFSET_SF)};
        break;
    case RESTORE: case RESTORE_EXTENDED:
        if (number < REGISTERS) rule = run->initial.saved[number];
        break;
    case REGISTER: rule = (struct frame_rule){IN_REGISTER, (int32_t)operand(run)}; break;
    case EXPRESSION: rule = (struct frame_rule){AT_EXPRESSION, expression_operand(run)}; break;
    case VAL_EXPRESSION: rule = (struct frame_rule){IS_EXPRESSION, expression_operand(run)}; break;
    case UNDEFINED: rule.how = LOST; break;
    case SAME_VALUE: break;
    default: return false;
    }
    if (number < REGISTERS) run->rules->saved[number] = rule;
    return true;
}

static bool interpret_one(struct interpreter *run)
{
    struct frame_rules *rules = run->rules;
    uint8_t byte = *run->at++, low_bits = byte & 0x3f;
    enum instruction code = byte & 0xc0 ? byte & 0xc0 : byte;
    switch (code) {
    case NOP: return true;
    case GNU_ARGS_SIZE: operand(run); return true;
    case SET_LOC: run->location = read_pointer(&run->at, run->common->encoding); return true;
    case ADVANCE_LOC: run->location += low_bits * run->common->code_unit; return true;
    case ADVANCE_LOC1: case ADVANCE_LOC2: case ADVANCE_LOC4:
        run->location += simspt_read_fixed(&run->at, 1 << (code - ADVANCE_LOC1), false)
            * run->common->code_unit;
        return true;
    case REMEMBER_STATE:
        if (run->depth == MOST_REMEMBERED) return false;
        run->remembered[run->depth++] = *rules;
        return true;
    case RESTORE_STATE:
        if (!run->depth) return false;
        *rules = run->remembered[--run->depth];
        return true;
    case DEF_CFA: case DEF_CFA_SF: case DEF_CFA_REGISTER:
        rules->base.how = IS_OFFSET;
        rules->base_register = (int)operand(run);
        if (code == DEF_CFA) rules->base.value = (int32_t)operand(run);
        if (code == DEF_CFA_SF) rules->base.value = scaled_operand(run, true);
        return true;
    case DEF_CFA_OFFSET: rules->base.value = (int32_t)operand(run); return true;
    case DEF_CFA_OFFSET_SF: rules->base.value = scaled_operand(run, true); return true;
    case DEF_CFA_EXPRESSION:
        rules->base = (struct frame_rule){IS_EXPRESSION, expression_operand(run)};
        return true;
    case OFFSET: case RESTORE: return set_saved(run, code, low_bits);
    default: return set_saved(run, code, operand(run));
    }
}

static bool interpret(struct interpreter *run, const uint8_t *from, const uint8_t *end,
                      uintptr_t address)
{
    for (run->at = from; from <= run->at && run->at < end && run->location <= address;)
        if (!interpret_one(run)) return false;
    return from <= run->at && run->at <= end;
}

bool simspt_find_rules(const uint8_t *index, uintptr_t address, struct frame_rules *rules)
{
    struct common_entry common;
    const uint8_t *entry = find_entry(index, address);
    if (!entry || read_int(entry) <= 0) return false;
    if (!read_common_entry(entry + 4 - read_int(entry + 4), &common)) return false;
    const uint8_t *at = entry + 8, *end = entry + 4 + read_int(entry);
    uintptr_t function = read_pointer(&at, common.encoding);
    if (address - function >= read_pointer(&at, common.encoding & 0x0f)) return false;
    uint64_t skipped = common.has_augmentation ? simspt_read_leb(&at, false) : 0;
    at += skipped;

    *rules = (struct frame_rules){
        .entry = entry, .function = function, .is_signal = common.is_signal, .is_blank = true,
    };
    for (const uint8_t *each = at; each < end && rules->is_blank; each++)
        rules->is_blank = *each == NOP;
    struct interpreter run; /* Most of it is never used, and so is not cleared. */
    run.common = &common, run.rules = rules, run.initial = *rules;
    run.depth = 0, run.location = function;
    if (!interpret(&run, common.instructions, common.end, address)) return false;
    run.initial = *rules;
    return interpret(&run, at, end, address) && (unsigned)rules->base_register < REGISTERS;
}
