/* Finding the caller of x86-64 code that has no unwind table, or a wrong one, as hand-written
 * kernels and compiled-at-run-time code do.
 *
 * A search of the stack would find the return addresses of calls that are long over. But every
 * function knows its own way out. So this follows the instructions to a return, and carries out
 * only those that can move the stack pointer or restore a register. */
#include "frames.h"

#define READS_CODE __attribute__((no_sanitize("address")))

enum { LONGEST = 32, MOST_INSTRUCTIONS = 6000, MOST_STORES = 24, NO_BASE = -1 };
enum { TWO_BYTES = 0x100, VECTOR = 0x200 }; /* Added to an opcode. */

/* What follows each one-byte opcode: m a ModRM byte, b a byte, w two, z two or four, v up to eight,
 * o an address, B and Z a ModRM byte and then b or z, f those in a `test`. x ends the search. */
static const char OPERANDS[] =
    "mmmmbzxxmmmmbzxx" "mmmmbzxxmmmmbzxx" "mmmmbzxxmmmmbzxx" "mmmmbzxxmmmmbzxx"
    "xxxxxxxxxxxxxxxx" "................" "xxxmxxxxzZbB...." "bbbbbbbbbbbbbbbb"
    "BZxBmmmmmmmmmmmm" "..........x....." "oooo....bz......" "bbbbbbbbvvvvvvvv"
    "BBw.xxBZx.xxxbxx" "mmmmxxx.mmmmmmmm" "bbbbbbbbzzxb...." "xxxxx.ff......mm"
    /* After 0x0f: */
    "mmmmx.xxxxxxxm.B" "mmmmmmmmmmmmmmmm" "mmmmxxxxmmmmmmmm" "......xxmxBxxxxx"
    "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "BBBBmmm.mmxxmmmm"
    "zzzzzzzzzzzzzzzz" "mmmmmmmmmmmmmmmm" "...mBmxx...mBmmm" "mmmmmmmmmxBmmmmm"
    "mmBmBBBm........" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmx";

static const int8_t DWARF_NUMBER[] = {0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15};

struct instruction {
    int length, opcode, extension; /* The last is ModRM's middle field, as part of the opcode. */
    int named, base;               /* Registers. The base is NO_BASE in all but plain addresses. */
    bool is_wide, in_memory;
    uintptr_t displacement, immediate;
};

static bool is_prefix(uint8_t byte)
{
    return (byte & 0xe7) == 0x26 || (byte & 0xfc) == 0x64 || byte == 0xf0 || (byte & 0xfe) == 0xf2;
}

READS_CODE static void read_modrm(const uint8_t **at, int rex, struct instruction *each)
{
    int modrm = *(*at)++, mode = modrm >> 6, low = modrm & 7;
    bool is_indexed = false;
    each->extension = modrm >> 3 & 7;
    each->named = DWARF_NUMBER[each->extension | (rex & 4) << 1];
    each->in_memory = mode != 3;
    if (each->in_memory && low == 4) {
        is_indexed = (**at >> 3 & 7) != 4 || rex & 2;
        low = *(*at)++ & 7;
    }
    bool is_absolute = !mode && low == 5;
    each->base = is_absolute || is_indexed ? NO_BASE : DWARF_NUMBER[low | (rex & 1) << 3];
    each->displacement = simspt_read_fixed(at, mode == 1 ? 1 : mode == 2 || is_absolute ? 4 : 0, 1);
}

/* Of VEX, EVEX and XOP instructions, only the length matters. */
READS_CODE static char skip_vector_opcode(const uint8_t **at, int first)
{
    int map = first == 0xc5 ? 1 : **at & (first == 0x62 ? 7 : 31);
    *at += first == 0xc5 ? 1 : first == 0x62 ? 3 : 2;
    char legacy = OPERANDS[TWO_BYTES + *(*at)++];
    if (map == 1) return legacy == 'B' || (legacy == '.' && (*at)[-1] == 0x77) ? legacy : 'm';
    return map == 3 || map == 8 ? 'B' : map == 10 ? 'Z' : 'm';
}

READS_CODE static bool decode(const uint8_t *start, struct instruction *each)
{
    const uint8_t *at = start;
    int word_bytes = 4;
    for (; is_prefix(*at) && at < start + 14; at++) word_bytes = *at == 0x66 ? 2 : word_bytes;
    int rex = (*at & 0xf0) == 0x40 ? *at++ : 0, opcode = *at++;
    char operands = OPERANDS[opcode];
    if (opcode == 0xc4 || opcode == 0xc5 || opcode == 0x62 || (opcode == 0x8f && *at & 0x18)) {
        operands = skip_vector_opcode(&at, opcode);
        opcode = VECTOR;
    } else if (opcode == 0x0f) {
        operands = OPERANDS[opcode = TWO_BYTES + *at++];
        at += opcode == TWO_BYTES + 0x38 || opcode == TWO_BYTES + 0x3a;
    }
    *each = (struct instruction){
        .opcode = opcode, .is_wide = rex & 8, .named = DWARF_NUMBER[(opcode & 7) | (rex & 1) << 3],
    };
    if (each->is_wide) word_bytes = 4;
    if (operands == 'm' || operands == 'B' || operands == 'Z' || operands == 'f')
        read_modrm(&at, rex, each);
    if (operands == 'f') operands = each->extension > 1 ? '.' : opcode & 1 ? 'z' : 'b';
    int bytes = 0;
    switch (operands) {
    case 'b': case 'B': bytes = 1; break;
    case 'w': bytes = 2; break;
    case 'z': case 'Z': bytes = word_bytes; break;
    case 'v': bytes = each->is_wide ? 8 : word_bytes; break;
    case 'o': bytes = 8; break;
    }
    each->immediate = simspt_read_fixed(&at, bytes, true);
    each->length = (int)(at - start);
    return operands != 'x';
}

/* The last instructions of a mapping have nothing after them. */
READS_CODE static bool fetch(uintptr_t address, struct readable *known, struct instruction *each)
{
    if (simspt_can_read(known, address, LONGEST)) return decode((const uint8_t *)address, each);
    uint8_t padded[LONGEST] = {0};
    size_t count = 0;
    for (; count < LONGEST && simspt_can_read(known, address + count, 1); count++)
        padded[count] = *(const volatile uint8_t *)(address + count);
    return decode(padded, each) && (size_t)each->length <= count;
}

/* What the function would store on its way is kept aside. */
struct rehearsal {
    uintptr_t *at;
    struct readable *known;
    int stores;
    struct { uintptr_t address, value; } stored[MOST_STORES];
};

static void store(struct rehearsal *run, uintptr_t address, uintptr_t value)
{
    int slot = 0;
    while (slot < run->stores && run->stored[slot].address != address) slot++;
    if (slot == MOST_STORES) return;
    run->stores += slot == run->stores;
    run->stored[slot].address = address, run->stored[slot].value = value;
}

static uintptr_t load(struct rehearsal *run, uintptr_t address)
{
    uintptr_t value;
    for (int slot = 0; slot < run->stores; slot++)
        if (run->stored[slot].address == address) return run->stored[slot].value;
    return simspt_read_word(run->known, address, &value) ? value : 0;
}

static void push(struct rehearsal *run, uintptr_t value)
{
    store(run, run->at[DWARF_SP] -= 8, value);
}

static uintptr_t pop(struct rehearsal *run) { return load(run, (run->at[DWARF_SP] += 8) - 8); }

static void move_or_add(struct rehearsal *run, const struct instruction *each)
{
    uintptr_t *named = &run->at[each->named], *other = &run->at[each->base];
    uintptr_t address = *other + each->displacement;
    bool is_on_stack = each->base == DWARF_SP || each->base == DWARF_BP;
    int opcode = each->opcode;
    if (each->in_memory) {
        if (opcode == 0x8d) *named = address;
        if (opcode == 0x89 && is_on_stack) store(run, address, *named);
        if (opcode == 0x8b && (each->base == DWARF_SP || each->named == DWARF_SP
                               || (is_on_stack && address - run->at[DWARF_SP] < 1 << 24)))
            *named = load(run, address);
    } else if (opcode == 0x81 || opcode == 0x83) {
        if (each->extension == 0) *other += each->immediate;
        if (each->extension == 4) *other &= each->immediate;
        if (each->extension == 5) *other -= each->immediate;
    } else if (opcode == 0x89 || opcode == 0x01 || opcode == 0x29) {
        *other = opcode == 0x89 ? *named : opcode == 0x01 ? *other + *named : *other - *named;
    } else if (opcode == 0x8b) {
        *named = *other;
    }
}

static void carry_out(struct rehearsal *run, const struct instruction *each)
{
    int opcode = each->opcode;
    if ((opcode & ~7) == 0x50) {
        push(run, run->at[each->named]);
    } else if ((opcode & ~7) == 0x58) {
        uintptr_t value = pop(run);
        run->at[each->named] = value;
    } else if (opcode == 0x68 || opcode == 0x6a || opcode == 0x9c
               || (opcode == 0xff && each->extension == 6)) {
        push(run, 0);
    } else if (opcode == 0x8f || opcode == 0x9d) {
        pop(run);
    } else if (opcode == 0xc9) { /* leave */
        run->at[DWARF_SP] = run->at[DWARF_BP];
        run->at[DWARF_BP] = pop(run);
    } else if (each->is_wide && opcode < 0x90 && each->base != NO_BASE) {
        move_or_add(run, each);
    }
}

static bool is_branch(int opcode)
{
    return (opcode & ~15) == 0x70 || (opcode & ~15) == TWO_BYTES + 0x80 || (opcode & ~3) == 0xe0;
}

/* A jump through a pointer may be a tail call. If not, no return address will be found. */
static bool leaves(const struct instruction *each)
{
    return (each->opcode & ~1) == 0xc2 || (each->opcode == 0xff && each->extension == 4);
}

/* Branches forwards mostly leave loops or skip them, so the first attempt takes them all. Later
 * ones choose at random, as does one that keeps going round. */
bool simspt_run_to_return(struct registers *registers, struct readable *known, unsigned attempt)
{
    enum { FEW_TURNS = 4 };
    struct rehearsal run = {registers->at, known};
    struct instruction each;
    uintptr_t at = registers->at[DWARF_PC];
    uint64_t random = at + attempt;
    unsigned turns = attempt ? FEW_TURNS : 0;
    for (int left = MOST_INSTRUCTIONS; left-- && fetch(at, known, &each);) {
        at += (uintptr_t)each.length;
        bool goes_back = (intptr_t)each.immediate < 0;
        if (leaves(&each)) {
            registers->at[DWARF_PC] = pop(&run);
            return true;
        } else if (each.opcode == 0xe9 || each.opcode == 0xeb) {
            at += each.immediate;
            turns += goes_back;
        } else if (is_branch(each.opcode)) {
            random = random * 6364136223846793005 + 1442695040888963407;
            if (turns < FEW_TURNS ? !goes_back : random >> 63) at += each.immediate;
        } else {
            carry_out(&run, &each);
        }
    }
    return false;
}

/* Whether its first instructions move the stack pointer. */
bool simspt_makes_frame(uintptr_t function, struct readable *known)
{
    enum { FIRST_INSTRUCTIONS = 8 };
    struct registers registers = {{0}};
    struct rehearsal run = {registers.at, known};
    struct instruction each;
    for (int left = FIRST_INSTRUCTIONS; left-- && fetch(function, known, &each);) {
        if (leaves(&each) || each.opcode == 0xe9 || each.opcode == 0xeb) break;
        if (each.opcode != 0x8b) carry_out(&run, &each);
        if (registers.at[DWARF_SP]) return true;
        function += (uintptr_t)each.length;
    }
    return false;
}

READS_CODE bool simspt_follows_call(uintptr_t address, struct readable *known)
{
    enum { DIRECT_BYTES = 5, MOST_BYTES = 7 };
    struct instruction each;
    for (int length = 2; length <= MOST_BYTES; length++) {
        uintptr_t start = address - (uintptr_t)length;
        if (!simspt_can_read(known, start, (size_t)length)) return false;
        uint8_t opcode = *(const volatile uint8_t *)start;
        if (opcode == 0xe8 && length == DIRECT_BYTES) return true;
        if (opcode == 0xff && fetch(start, known, &each) && each.extension == 2
            && each.length == length)
            return true;
    }
    return false;
}
