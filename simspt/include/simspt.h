/* Markers for simspt: name a part of a program, and it becomes a site of kind `region`.
 *
 *     simspt_begin("solve");  ...  simspt_end("solve");
 *     simspt_point("step");   a place for a delay, with no length
 *
 * Copy this file into your project. There is no library to link, and unless simspt runs the
 * program a marker costs one test of a pointer. SIMSPT_OFF removes the markers altogether.
 *
 * For Fortran, compile this file once and link the object:
 *
 *     cc -DSIMSPT_FORTRAN -x c -c simspt.h -o simspt.o
 *     call simspt_begin("solve")
 */
#ifndef SIMSPT_H
#define SIMSPT_H

#include <stddef.h>
#include <string.h>

#define SIMSPT_BEGIN_ 1
#define SIMSPT_END_ 2

#ifdef __cplusplus
extern "C" {
#endif

#if defined __linux__ && defined __GNUC__ && !defined SIMSPT_OFF

typedef void (*simspt_hook_)(int what, const char *name, size_t length);

/* Weak, so that a program links even where dlsym is in a library of its own. */
static void *simspt_dlsym_(void *, const char *) __attribute__((weakref("dlsym")));

static __inline__ simspt_hook_ simspt_find_hook_(void)
{
    static void *known = &known; /* Until it is looked up. */
    void *found = __atomic_load_n(&known, __ATOMIC_RELAXED);
    simspt_hook_ hook;
    if (found == &known) {
        found = simspt_dlsym_ ? simspt_dlsym_(NULL, "simspt_mark") : NULL;
        __atomic_store_n(&known, found, __ATOMIC_RELAXED);
    }
    memcpy(&hook, &found, sizeof hook);
    return hook;
}

#define SIMSPT_MARK_(what, name, length)            \
    do {                                            \
        simspt_hook_ hook = simspt_find_hook_();    \
        if (hook && name) hook(what, name, length); \
    } while (0)

#else
#define SIMSPT_MARK_(what, name, length) ((void)(what), (void)(name))
#endif

#ifndef SIMSPT_FORTRAN

static __inline__ void simspt_begin(const char *name)
{
    SIMSPT_MARK_(SIMSPT_BEGIN_, name, strlen(name));
}

static __inline__ void simspt_end(const char *name)
{
    SIMSPT_MARK_(SIMSPT_END_, name, strlen(name));
}

static __inline__ void simspt_point(const char *name)
{
    SIMSPT_MARK_(SIMSPT_BEGIN_ | SIMSPT_END_, name, strlen(name));
}

#else

/* Fortran passes a text's length after the other arguments, and pads the text with blanks. */
static void simspt_mark_padded_(int what, const char *name, size_t length)
{
    while (length && name[length - 1] == ' ') length--;
    SIMSPT_MARK_(what, name, length);
}

void simspt_begin_(const char *name, size_t length)
{
    simspt_mark_padded_(SIMSPT_BEGIN_, name, length);
}

void simspt_end_(const char *name, size_t length)
{
    simspt_mark_padded_(SIMSPT_END_, name, length);
}

void simspt_point_(const char *name, size_t length)
{
    simspt_mark_padded_(SIMSPT_BEGIN_ | SIMSPT_END_, name, length);
}

#endif

#ifdef __cplusplus
}
#endif

#endif
