/* Becoming the runtime's one OMPT tool, and passing everything on to the tool it would have had. */
#include "ompt.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct tool {
    int (*initialize)(ompt_lookup lookup, int device, uint64_t *data);
    void (*finalize)(uint64_t *data);
    uint64_t data;
};

typedef struct tool *(*tool_starter)(unsigned version, const char *runtime);

static struct tool *guest;
static ompt_callback guest_callbacks[OMPT_EVENTS];
static ompt_lookup runtime_lookup;
static int (*set_callback)(int event, ompt_callback callback);
static int (*get_callback)(int event, ompt_callback *callback);

#define RELAY(event)                                                                       \
    static void relay_##event(word a, word b, word c, word d, word e, word f)              \
    {                                                                                      \
        ompt_callback theirs = __atomic_load_n(&guest_callbacks[event], __ATOMIC_RELAXED); \
        if (theirs) theirs(a, b, c, d, e, f);                                              \
        simspt_ompt_callbacks[event](a, b, c, d, e, f);                                    \
    }
#define EACH_EVENT(DO)                                                                        \
    DO(OMPT_PARALLEL_BEGIN) DO(OMPT_PARALLEL_END) DO(OMPT_TASK_CREATE) DO(OMPT_TASK_SCHEDULE) \
    DO(OMPT_IMPLICIT_TASK) DO(OMPT_SYNC_REGION_WAIT) DO(OMPT_DEPENDENCES) DO(OMPT_WORK)       \
    DO(OMPT_MASKED) DO(OMPT_SYNC_REGION)
#define ROW(event) [event] = relay_##event,

EACH_EVENT(RELAY)
static const ompt_callback relays[OMPT_EVENTS] = {EACH_EVENT(ROW)};

static bool is_relayed(int event) { return event >= 0 && event < OMPT_EVENTS && relays[event]; }

static int set_for_guest(int event, ompt_callback callback)
{
    if (!is_relayed(event)) return set_callback(event, callback);
    __atomic_store_n(&guest_callbacks[event], callback, __ATOMIC_RELAXED);
    return set_callback(event, relays[event]);
}

static int get_for_guest(int event, ompt_callback *callback)
{
    if (!is_relayed(event)) return get_callback(event, callback);
    if (guest_callbacks[event]) *callback = guest_callbacks[event];
    return guest_callbacks[event] != NULL;
}

static void *look_up_for_guest(const char *name)
{
    if (!strcmp(name, "ompt_set_callback")) return set_for_guest;
    return strcmp(name, "ompt_get_callback") ? runtime_lookup(name) : get_for_guest;
}

/* A guest that declines must hear nothing more. */
static void dismiss_guest(void)
{
    enum { MOST_EVENTS = 64 };
    ompt_callback callback;
    for (int event = 1; event < MOST_EVENTS; event++)
        if (get_for_guest(event, &callback)) set_for_guest(event, NULL);
    guest = NULL;
}

static int initialize(ompt_lookup lookup, int device, uint64_t *data)
{
    (void)data;
    runtime_lookup = lookup;
    set_callback = lookup("ompt_set_callback");
    get_callback = lookup("ompt_get_callback");
    simspt_ompt_task_info = lookup("ompt_get_task_info");
    simspt_log("ompt");
    for (int event = 0; event < OMPT_EVENTS; event++)
        if (relays[event]) set_callback(event, relays[event]);
    if (guest && !guest->initialize(look_up_for_guest, device, &guest->data)) dismiss_guest();
    return true;
}

static void finalize(uint64_t *data)
{
    (void)data;
    if (guest && guest->finalize) guest->finalize(&guest->data);
}

static struct tool *start_tool_in(void *library, unsigned version, const char *runtime)
{
    tool_starter start = dlsym(library, "ompt_start_tool");
    return start && !simspt_is_own((uintptr_t)start) ? start(version, runtime) : NULL;
}

/* As the runtime would have gone on to do. */
static struct tool *start_listed_tool(unsigned version, const char *runtime)
{
    const char *list = getenv("OMP_TOOL_LIBRARIES");
    for (size_t length; list && *list; list += length + (list[length] == ':')) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%.*s", (int)(length = strcspn(list, ":")), list);
        void *library = length ? dlopen(path, RTLD_LAZY) : NULL;
        struct tool *tool = library ? start_tool_in(library, version, runtime) : NULL;
        if (tool) return tool;
        if (library) dlclose(library);
    }
    return NULL;
}

/* Under ThreadSanitizer the runtime loads Archer, but only if it finds no other tool. */
EXPORT struct tool *ompt_start_tool(unsigned version, const char *runtime)
{
    static struct tool own = {initialize, finalize};
    static bool is_taken;
    bool is_wanted = simspt_begin_thread() && !dlsym(RTLD_DEFAULT, "__tsan_init")
        && !__atomic_exchange_n(&is_taken, true, __ATOMIC_RELAXED);
    struct tool *other = start_tool_in(RTLD_NEXT, version, runtime);
    if (is_wanted) guest = other ? other : start_listed_tool(version, runtime);
    dlerror();
    return is_wanted ? &own : other;
}
