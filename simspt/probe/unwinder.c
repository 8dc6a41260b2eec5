/* From one frame to its caller: by the unwind table, or else by the code. A caller is believed only
 * if its frame lies further up the stack, and a call comes just before its address. */
#include "frames.h"

#include <dlfcn.h>
#include <string.h>
#include <ucontext.h>

#include "python.h"

#if defined __x86_64__
enum { ATTEMPTS = 3 };

static const uint8_t SAVED[] = {DWARF_PC, DWARF_BP, DWARF_BX, DWARF_R12, 13, 14, 15};

/* glibc's struct dl_find_object. Since 2.35 it finds even a module that no scan has seen. */
struct found_object { uint64_t flags; void *start, *end, *map, *index; uint64_t reserved[7]; };
static int (*find_object)(void *, struct found_object *);

void simspt_prepare_unwinding(void)
{
#ifndef WITHOUT_FIND_OBJECT
    find_object = dlvsym(RTLD_DEFAULT, "_dl_find_object", "GLIBC_2.35");
    if (!find_object) dlerror();
#endif
}

static bool look_up_rules(uintptr_t address, struct readable *known, struct frame_rules *rules)
{
    struct found_object found;
    const uint8_t *index = NULL;
    if (!find_object) index = simspt_frame_index(address);
    else if (!find_object((void *)address, &found)) index = found.index;
    return simspt_can_read(known, (uintptr_t)index, 1) && simspt_find_rules(index, address, rules);
}

/* A compiler moves the loop's cold code to a function that begins in the loop's frame. */
static bool is_python_loop(const struct frame_rules *rules, struct readable *known)
{
    enum { PROLOGUE_BYTES = 96 };
    struct frame_rules first, loop;
    uintptr_t start = simspt_python_loop();
    if (rules->function == start) return true;
    return start && look_up_rules(start + PROLOGUE_BYTES, known, &loop)
        && look_up_rules(rules->function, known, &first) && loop.base_register == DWARF_SP
        && first.base_register == DWARF_SP && first.base.value == loop.base.value
        && first.base.value > PROLOGUE_BYTES;
}

static bool abridge(const struct frame_rules *rules, struct frame_step *step)
{
    step->offset = rules->base.value;
    step->base_register = (uint8_t)rules->base_register;
    for (size_t i = 0; i < COUNT_OF(SAVED); i++) {
        struct frame_rule rule = rules->saved[SAVED[i]];
        step->saved[i] = (int8_t)(rule.value / 8);
        bool fits = rule.how == AT_OFFSET && rule.value && step->saved[i] * 8 == rule.value;
        if (!fits && rule.how != UNCHANGED) return false;
    }
    return rules->base.how == IS_OFFSET && rules->saved[DWARF_SP].how == UNCHANGED;
}

/* Returns whether the answer holds for as long as the modules stay as they are. */
static bool work_out_step(uintptr_t address, bool is_call, struct readable *known,
                          struct frame_step *step)
{
    struct frame_rules rules;
    *step = (struct frame_step){.method = BY_CODE, .facts.role = simspt_role_of(address)};
    step->facts.is_plumbing = simspt_is_plumbing(address);
    if (!simspt_pin_modules()) return false;
    bool has_rules = look_up_rules(address, known, &rules);
    if (has_rules) {
        step->facts.is_outermost = rules.saved[DWARF_PC].how == LOST;
        step->facts.is_signal = rules.is_signal;
        step->facts.runs_python =
            step->facts.role == MODULE_INTERPRETER && is_python_loop(&rules, known);
        step->method = abridge(&rules, step) ? BY_STEP : BY_RULES;
        /* Assembly often has the directives that begin and end an entry, and none between. */
        if (rules.is_blank && simspt_makes_frame(rules.function, known)) step->method = BY_CODE;
    }
    step->facts.is_return_point =
        !is_call || step->facts.is_signal || simspt_follows_call(address + 1, known);
    simspt_unpin_modules();
    return has_rules || step->facts.role != MODULE_UNKNOWN;
}

/* Threads share the steps without a lock. An entry that is half written fails its check. */
static struct frame_step find_step(uintptr_t address, bool is_call, struct cursor *cursor)
{
    static struct { uint64_t check, words[2]; } steps[1 << 12];
    union { struct frame_step step; uint64_t words[2]; } found;
    _Static_assert(sizeof found == sizeof found.words, "a step is two words");
    uint64_t key = (2 * address + is_call) * 0x9e3779b97f4a7c15;
    __typeof__(*steps) *slot = &steps[key >> 52];
    key += cursor->modules_version;
    for (int i = 0; i < 2; i++) found.words[i] = __atomic_load_n(&slot->words[i], __ATOMIC_RELAXED);
#define CHECK (key ^ (found.words[0] * 0xff51afd7ed558ccd + found.words[1] * 0xc4ceb9fe1a85ec53))
    if (__atomic_load_n(&slot->check, __ATOMIC_RELAXED) == CHECK) return found.step;
    if (!work_out_step(address, is_call, &cursor->readable, &found.step)) return found.step;
    for (int i = 0; i < 2; i++) __atomic_store_n(&slot->words[i], found.words[i], __ATOMIC_RELAXED);
    __atomic_store_n(&slot->check, CHECK, __ATOMIC_RELAXED);
    return found.step;
}

/* On a stack that is not known, such as a coroutine's, each page is tried before it is read. */
static void enter_stack(struct cursor *cursor)
{
    uintptr_t pointer = cursor->registers.at[DWARF_SP];
    cursor->readable.low = pointer;
    cursor->readable.high = simspt_end_of_stack(pointer);
}

void simspt_begin_unwinding(struct cursor *cursor, const void *context)
{
    static const uint8_t IN_CONTEXT[REGISTERS] = {
        REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI, REG_RBP, REG_RSP, REG_R8,
        REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15, REG_RIP,
    };
    for (int i = 0; context && i < REGISTERS; i++)
        cursor->registers.at[i] = ((const ucontext_t *)context)->uc_mcontext.gregs[IN_CONTEXT[i]];
    memset(cursor->readable.pages, 0, sizeof cursor->readable.pages);
    enter_stack(cursor);
    cursor->modules_version = simspt_closings() << 32 ^ simspt_modules_version();
    cursor->modules_version += simspt_python_loop();
    cursor->address = cursor->registers.at[DWARF_PC];
    cursor->step = find_step(cursor->address, false, cursor);
}

static bool move_to(struct cursor *cursor, uintptr_t return_address, uintptr_t stack_pointer)
{
    bool was_interrupted = cursor->step.facts.is_signal;
    /* After the return address is popped, as in vfork, a frame has no size. */
    if (!was_interrupted && stack_pointer < cursor->registers.at[DWARF_SP]) return false;
    uintptr_t address = return_address - !was_interrupted;
    struct frame_step step = find_step(address, !was_interrupted, cursor);
    if (!return_address || !step.facts.is_return_point) return false;
    cursor->address = address;
    cursor->step = step;
    return true;
}

static bool take_step(struct cursor *cursor)
{
    const struct frame_step step = cursor->step;
    uintptr_t *at = cursor->registers.at, values[COUNT_OF(SAVED)];
    uintptr_t base = at[step.base_register] + (uintptr_t)step.offset;
    for (size_t i = 0; i < COUNT_OF(SAVED); i++) {
        uintptr_t place = base + 8 * (uintptr_t)step.saved[i];
        if (!step.saved[i]) values[i] = at[SAVED[i]];
        else if (!simspt_read_word(&cursor->readable, place, &values[i])) return false;
    }
    if (!move_to(cursor, values[0], base)) return false;
    for (size_t i = 0; i < COUNT_OF(SAVED); i++) at[SAVED[i]] = values[i];
    at[DWARF_SP] = base;
    return true;
}

static bool adopt(struct cursor *cursor, const struct registers *outer)
{
    bool may_change_stack = cursor->step.facts.is_signal;
    if (!move_to(cursor, outer->at[DWARF_PC], outer->at[DWARF_SP])) return false;
    cursor->registers = *outer;
    if (may_change_stack) enter_stack(cursor);
    return true;
}

__attribute__((noinline)) static bool follow_rules(struct cursor *cursor)
{
    struct frame_rules rules;
    struct registers outer = cursor->registers;
    if (!simspt_pin_modules()) return false;
    bool is_found = look_up_rules(cursor->address, &cursor->readable, &rules)
        && simspt_apply_rules(&rules, &outer, &cursor->readable);
    simspt_unpin_modules();
    return is_found && adopt(cursor, &outer);
}

__attribute__((noinline)) static bool follow_code(struct cursor *cursor)
{
    bool is_found = false;
    if (!simspt_pin_modules()) return false;
    for (unsigned attempt = 0; attempt < ATTEMPTS && !is_found; attempt++) {
        struct registers outer = cursor->registers;
        is_found = simspt_run_to_return(&outer, &cursor->readable, attempt)
            && outer.at[DWARF_SP] > cursor->registers.at[DWARF_SP] && adopt(cursor, &outer);
    }
    simspt_unpin_modules();
    return is_found;
}

bool simspt_step_out(struct cursor *cursor)
{
    if (cursor->step.facts.is_outermost) return false;
    if (cursor->step.method == BY_STEP && take_step(cursor)) return true;
    return (cursor->step.method == BY_RULES && follow_rules(cursor)) || follow_code(cursor);
}
#else
/* Elsewhere a path has only the running function, and counts as incomplete. */
void simspt_prepare_unwinding(void) { simspt_unwind_to_program(0); /* It sets itself up. */ }

void simspt_begin_unwinding(struct cursor *cursor, const void *context)
{
    *cursor = (struct cursor){.address = context ? simspt_program_counter(context) : 0};
    cursor->step.facts.role = simspt_role_of(cursor->address);
    cursor->step.facts.is_plumbing = !context;
}

bool simspt_step_out(struct cursor *cursor)
{
    if (cursor->step.facts.role != MODULE_RUNTIME) return false;
    uintptr_t caller = simspt_unwind_to_program(cursor->address);
    if (caller == cursor->address) return false;
    cursor->address = caller - 1;
    cursor->step.facts.role = simspt_role_of(caller);
    return true;
}
#endif
