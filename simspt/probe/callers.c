/* Finding the program's own code above a call that came through a language binding. */
#include "probe.h"

#include <unwind.h>

#include "python.h"

enum { SLOTS = 4096, MAX_FRAMES = 24, MAX_STACK_WORDS = 2048 };

/* What is known about a return address, packed into one word so that threads need no lock. */
enum { ADDRESS_BITS = 48, DIRECT = 0xffff, FROM_PYTHON = 0xfffe };
static uint64_t routes[SLOTS]; /* address | (DIRECT, FROM_PYTHON or a stack distance) << 48 */
static uint64_t seen[SLOTS];   /* Pairs of return addresses that unwinding has confirmed. */

static size_t slot_of(uint64_t key) { return key * 0x9e3779b97f4a7c15 >> 52; }

struct climb {
    uintptr_t from, found, frame_end;
    int frames;
    bool passed_from;
};

static _Unwind_Reason_Code climb_one_frame(struct _Unwind_Context *context, void *data)
{
    struct climb *climb = data;
    uintptr_t address = _Unwind_GetIP(context);
    climb->passed_from |= address == climb->from;
    enum module_role role = climb->passed_from ? simspt_role_of(address) : MODULE_RUNTIME;
    if (role == MODULE_RUNTIME && ++climb->frames < MAX_FRAMES) return _URC_NO_REASON;
    if (role != MODULE_RUNTIME && address) {
        climb->found = address;
        climb->frame_end = _Unwind_GetCFA(context);
    }
    return _URC_END_OF_STACK;
}

static struct climb climb_from(uintptr_t from)
{
    struct climb climb = {.from = from, .found = from};
    _Unwind_Backtrace(climb_one_frame, &climb);
    return climb;
}

/* The first return address outside the runtimes, from the frame that is running at `from`. */
uintptr_t simspt_unwind_to_program(uintptr_t from) { return climb_from(from).found; }

uintptr_t simspt_unwind_to_frame(uintptr_t from, uintptr_t *frame_end)
{
    struct climb climb = climb_from(from);
    *frame_end = climb.frame_end;
    return climb.found;
}

static uint64_t pair_key(uintptr_t binding, uintptr_t caller) { return binding * 0x10001 ^ caller; }

static void remember(uintptr_t address, uint64_t route)
{
    uint64_t packed = address | route << ADDRESS_BITS;
    __atomic_store_n(&routes[slot_of(address)], packed, __ATOMIC_RELAXED);
}

/* Unwinding takes microseconds. But a binding's frames have a fixed size, so the caller's return
 * address is at the same distance up the stack next time. */
__attribute__((no_sanitize("address")))
static uintptr_t learn_route(uintptr_t address, const uintptr_t *stack)
{
    simspt_self.setting_up = true;
    simspt_scan_modules();
    enum module_role role = simspt_role_of(address);
    if (role != MODULE_RUNTIME) {
        remember(address, role == MODULE_PYTHON ? FROM_PYTHON : DIRECT);
        return role == MODULE_PYTHON ? simspt_python_caller(address) : address;
    }
    struct climb climb = climb_from(address);
    ptrdiff_t distance = climb.frame_end ? (const uintptr_t *)climb.frame_end - stack - 1 : 0;
    if (distance >= MAX_STACK_WORDS) distance = 0;
    while (distance > 0 && stack[distance] != climb.found) distance--;
    if (distance > 0) {
        uint64_t pair = pair_key(address, climb.found);
        __atomic_store_n(&seen[slot_of(pair)], pair, __ATOMIC_RELAXED);
        remember(address, (uint64_t)distance);
    }
    return climb.found;
}

__attribute__((noinline, no_sanitize("address")))
uintptr_t simspt_find_caller(uintptr_t address)
{
    if (address & PYTHON_ADDRESS) return address;
    const uintptr_t *stack = __builtin_frame_address(0);
    uint64_t known = __atomic_load_n(&routes[slot_of(address)], __ATOMIC_RELAXED);
    uint64_t route = known >> ADDRESS_BITS;
    if (known != (address | route << ADDRESS_BITS) || !route) return learn_route(address, stack);
    if (route == DIRECT) return address;
    if (route == FROM_PYTHON) return simspt_python_caller(address);
    uint64_t pair = pair_key(address, stack[route]);
    if (__atomic_load_n(&seen[slot_of(pair)], __ATOMIC_RELAXED) == pair) return stack[route];
    return learn_route(address, stack);
}
