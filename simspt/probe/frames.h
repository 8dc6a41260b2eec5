/* Unwinding the stack. All of it is safe in a signal handler at any instruction: it takes no lock,
 * allocates nothing, and reads only memory that it knows to be there. */
#pragma once
#include "probe.h"

/* memory.c */
struct readable { uintptr_t low, high, pages[16]; }; /* A stack, and pages that were tried. */
bool simspt_try_pages(struct readable *known, uintptr_t at, size_t size);

static inline bool simspt_can_read(struct readable *known, uintptr_t at, size_t size)
{
    bool is_on_stack = known->low <= at && at < known->high && size <= known->high - at;
    return is_on_stack || simspt_try_pages(known, at, size);
}

__attribute__((no_sanitize("address", "undefined")))
static inline bool simspt_read_word(struct readable *known, uintptr_t at, uintptr_t *into)
{
    if (!simspt_can_read(known, at, sizeof *into)) return false;
    *into = *(const volatile uintptr_t *)at;
    return true;
}

/* Between these, no other thread unloads a module. The first fails while one is doing so. */
bool simspt_pin_modules(void);
void simspt_unpin_modules(void);
uint64_t simspt_closings(void);

/* As DWARF numbers them on x86-64. */
enum { DWARF_BX = 3, DWARF_BP = 6, DWARF_SP = 7, DWARF_R12 = 12, DWARF_PC = 16, REGISTERS };
struct registers { uintptr_t at[REGISTERS]; };

/* frame_tables.c: what a module's .eh_frame says about one address. */
struct frame_rule {
    enum { UNCHANGED, LOST, AT_OFFSET, IS_OFFSET, IN_REGISTER, AT_EXPRESSION, IS_EXPRESSION } how;
    int32_t value; /* An expression is so many bytes from `entry`. */
};

struct frame_rules {
    struct frame_rule base, saved[REGISTERS]; /* The base is the caller's stack pointer. */
    int base_register;
    const uint8_t *entry;
    uintptr_t function;
    bool is_signal; /* The caller was interrupted, and made no call. */
    bool is_blank;  /* They are the same throughout the function. */
};

bool simspt_find_rules(const uint8_t *index, uintptr_t address, struct frame_rules *rules);

/* frame_expressions.c */
uint64_t simspt_read_leb(const uint8_t **at, bool is_signed);
uint64_t simspt_read_fixed(const uint8_t **at, int bytes, bool is_signed);
bool simspt_apply_rules(const struct frame_rules *, struct registers *, struct readable *);

/* epilogues.c: for code whose table is missing or wrong. */
bool simspt_run_to_return(struct registers *, struct readable *, unsigned attempt);
bool simspt_makes_frame(uintptr_t function, struct readable *);
bool simspt_follows_call(uintptr_t address, struct readable *);

/* unwinder.c */
struct frame_facts {
    uint8_t role;             /* A module_role. */
    bool is_plumbing : 1;     /* Of the probe or of an OpenMP runtime. */
    bool is_outermost : 1;
    bool runs_python : 1;     /* The interpreter's loop. */
    bool is_return_point : 1;
    bool is_signal : 1;
};

/* The usual rules in brief: the base is a register and an offset, and the rest lie near it. */
struct frame_step {
    int32_t offset;
    int8_t saved[7]; /* In words from the base, or 0. */
    uint8_t base_register;
    enum __attribute__((packed)) { BY_STEP, BY_RULES, BY_CODE } method;
    struct frame_facts facts;
    uint8_t unused;
};

struct cursor {
    struct registers registers;
    uintptr_t address; /* Within the instruction that is running, or the call. */
    struct frame_step step;
    struct readable readable;
    uint64_t modules_version;
};

void simspt_begin_unwinding(struct cursor *, const void *signal_context);
bool simspt_step_out(struct cursor *); /* False at the outermost frame, or if it is lost. */

/* Call it from a function that lives for as long as the cursor is used. */
__attribute__((always_inline)) static inline void simspt_begin_here(struct cursor *cursor)
{
#if defined __x86_64__
    __asm__ volatile("mov %%rbx, 24(%0); mov %%rbp, 48(%0); mov %%rsp, 56(%0); mov %%r12, 96(%0);"
                     "mov %%r13, 104(%0); mov %%r14, 112(%0); mov %%r15, 120(%0);"
                     "lea 0(%%rip), %%rax; mov %%rax, 128(%0)"
                     : : "D"(cursor->registers.at) : "rax", "memory");
#endif
    simspt_begin_unwinding(cursor, NULL);
}
