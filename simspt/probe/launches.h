/* What launches.c shares with launcher_options.c. */
#pragma once
#include "probe.h"

#include <string.h>

#define PRELOAD "LD_PRELOAD="

static inline bool starts_with(const char *text, const char *prefix)
{
    return !strncmp(text, prefix, strlen(prefix));
}

/* What the probe needs in the environment, as NAME=VALUE. NULL where launches are left alone. */
char *const *simspt_settings(void);

/* `prefix`, then `libraries` and the probe. It is never freed, as the process goes on to use it. */
char *simspt_with_probe(const char *prefix, const char *libraries);
