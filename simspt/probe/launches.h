/* What launches.c shares with launchers.c and launcher_options.c. */
#pragma once
#include "probe.h"

#include <string.h>

#define PRELOAD "LD_PRELOAD="

static inline bool starts_with(const char *text, const char *prefix)
{
    return !strncmp(text, prefix, strlen(prefix));
}

/* The entry of `environment` for the variable that `entry` sets, or NULL. */
const char *simspt_entry_like(char *const *environment, const char *entry);

/* What the probe needs in the environment, as NAME=VALUE. NULL where launches are left alone. */
char *const *simspt_settings(void);

/* `prefix`, then `libraries` and the probe. It is never freed, as the process goes on to use it. */
char *simspt_with_probe(const char *prefix, const char *libraries);
