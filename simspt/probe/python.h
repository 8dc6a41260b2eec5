/* Following Python. Places in its code get made-up addresses, which the log explains. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define PYTHON_ADDRESS (UINT64_C(1) << 63)
enum { PYTHON_LINE_SHIFT = 16 }; /* In a call path, a function's address holds the running line. */

struct python_place {
    char function[128], file[384];
    int line; /* Of the call, or where a sampled function begins. */
};

/* python.c */

/* The line that is calling into C, or else `native`. */
uintptr_t simspt_python_caller(uintptr_t native);

/* Likewise under the global lock, but above the library's locks, queues and futures. 0 if none. */
uintptr_t simspt_python_user(void);

/* Under the global lock. Returns whether samples can now name functions. */
bool simspt_learn_python(void);

/* The running frame and the function of a code object, or 0. Safe in a signal handler. */
struct readable;
uintptr_t simspt_python_frame(struct readable *known);
uintptr_t simspt_place_of_code(uintptr_t code, struct readable *known);

/* NULL for an address of native code. Safe in a signal handler. */
const struct python_place *simspt_python_place(uintptr_t address);

/* python_frames.c. Safe in a signal handler. */

/* The frame's address in a call path, or 0 if it runs no code. `frame` moves on to its caller. */
uintptr_t simspt_next_python_frame(uintptr_t *frame, struct readable *known, bool *ends_call);
uintptr_t simspt_python_function(void); /* The one that is running, or 0. */
uintptr_t simspt_python_loop(void);     /* The interpreter's function that runs them all. */

/* gil.c: the global lock, as its own mutex and conditions show it. */
extern const void *simspt_gil_mutex, *simspt_switch_mutex;
void simspt_before_gil_mutex(void);
void simspt_after_gil_mutex(void); /* Either of them. */
void simspt_before_gil_wait(const void *condition);
bool simspt_is_gil_signal(const void *condition, uintptr_t return_address);

/* Around a call inside which the interpreter may give the lock up. */
struct call;
struct visit;
bool simspt_enter_python(struct visit *visit, struct call *call, uintptr_t caller);
void simspt_leave_python(const struct visit *visit, uint64_t object);

/* python_locks.c, python_queues.c, python_timers.c. Under the global lock. */
void simspt_watch_asyncio(void *base_events);
void simspt_watch_python_locks(void);
bool simspt_watch_python_modules(void); /* Those imported since. Returns whether any are to come. */

/* python_methods.c */
typedef void *python_method(void *self, void *, void *, void *, void *); /* However it is called. */
python_method *simspt_replace_method(void *type, const char *name, python_method *with);
typedef void *python_wrapper(const void *data, void *function, void *arguments, void *keywords);
bool simspt_wrap_function(void *owner, const char *name, python_wrapper *wrapper, const void *data);
void *simspt_python_attribute(void *owner, const char *name); /* Borrowed; NULL without an error. */
