/* Places in Python code, which get made-up addresses that the log explains. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define PYTHON_ADDRESS (UINT64_C(1) << 63)

struct python_place {
    char function[128], file[384];
    int line; /* Of the call, or where a sampled function begins. */
};

/* The line that is calling into C, or else `native`. */
uintptr_t simspt_python_caller(uintptr_t native);

/* The running function, or 0 if there is none. Safe in a signal handler. */
uintptr_t simspt_python_function(void);

/* NULL for an address of native code. Safe in a signal handler. */
const struct python_place *simspt_python_place(uintptr_t address);
