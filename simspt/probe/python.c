/* Naming places in Python code. */
#include "frames.h"

#include <pthread.h>
#include <string.h>

#include "python.h"
#include "python_api.h"

enum { MAX_PLACES = 8192, CODE_WORDS = 18, MAX_HOPS = 3, MAX_LIBRARY_FRAMES = 6 };

/* A signal handler cannot ask the interpreter, so it follows pointers from the thread's state to
 * the running code object. These are the byte offsets of each hop and of the code's first line.
 * A path is used only if it leads to what the interpreter itself reports. */
static const struct path { int hops, offset[MAX_HOPS], first_line; } PATHS[] = {
    {2, {72, 0}, 68},     /* 3.13 and later */
    {3, {56, 0, 0}, 68},  /* 3.12 */
    {3, {56, 8, 32}, 72}, /* 3.11 */
    {2, {24, 32}, 40},    /* 3.9 and 3.10 */
};

/* Where things lie in a code object and a string, found by searching a known one. */
static struct {
    const struct path *path;
    int name, file, ascii_text, other_text;
} layout;

static struct entry {
    uint64_t key;
    bool ready, is_library;
    unsigned logged_in; /* The generation whose log explains it. */
    struct python_place place;
} places[MAX_PLACES];

static unsigned generation = 1; /* A forked child has a log of its own. */

/* A frame may be half gone when a signal comes. Returns whether any of it could be read. */
static bool peek(void *into, uintptr_t from, size_t size, struct readable *known)
{
    uintptr_t word;
    size_t done = 0;
    for (; done < size && simspt_read_word(known, from + done, &word); done += sizeof word)
        memcpy((char *)into + done, &word, size - done < sizeof word ? size - done : sizeof word);
    return done;
}

static uintptr_t follow(const struct path *path, int hops, struct readable *known)
{
    uintptr_t at = (uintptr_t)py.PyGILState_GetThisThreadState();
    for (int hop = 0; at && hop < hops; hop++)
        if (!simspt_read_word(known, at + (uintptr_t)path->offset[hop], &at)) return 0;
    return at & ~(uintptr_t)3; /* Since 3.14 the low bits are tags. */
}

static uint64_t key_of(uintptr_t first, uintptr_t second, int line)
{
    return ((first * 0x9e3779b97f4a7c15 ^ second) * 0xff51afd7ed558ccd + (uint64_t)line * 2) | 1;
}

/* The entry for `key`, or NULL when the table is full. Whoever gets `is_new` must publish it. */
static struct entry *claim(uint64_t key, bool *is_new)
{
    for (size_t tries = 0, slot = (key ^ key >> 32) / 2; tries < 64; tries++, slot++) {
        struct entry *entry = &places[slot % MAX_PLACES];
        uint64_t found = 0;
        *is_new = __atomic_compare_exchange_n(&entry->key, &found, key, false, __ATOMIC_ACQ_REL,
                                              __ATOMIC_ACQUIRE);
        if (*is_new || found == key) return entry;
    }
    return NULL;
}

static char *put_number(char *end, unsigned number)
{
    if (number >= 10) end = put_number(end, number / 10);
    *end++ = (char)('0' + number % 10);
    return end;
}

static char *put_text(char *end, const char *text)
{
    for (*end++ = '\t'; *text; text++) *end++ = *text == '\n' || *text == '\t' ? ' ' : *text;
    return end;
}

static void log_place(const struct entry *entry)
{
    char line[sizeof entry->place + 64];
    char *end = put_number(stpcpy(line, "python\t"), (unsigned)(entry - places));
    end = put_number(stpcpy(end, "\t"), (unsigned)entry->place.line);
    end = put_text(put_text(end, entry->place.function), entry->place.file);
    *end++ = '\n';
    simspt_log_text(line, (size_t)(end - line));
}

static void publish(struct entry *entry)
{
    __atomic_store_n(&entry->ready, true, __ATOMIC_RELEASE);
}

static uintptr_t address_of(struct entry *entry)
{
    if (__atomic_load_n(&entry->ready, __ATOMIC_ACQUIRE) && simspt_is_tracing()
        && __atomic_exchange_n(&entry->logged_in, generation, __ATOMIC_RELAXED) != generation)
        log_place(entry);
    return PYTHON_ADDRESS | (uintptr_t)(entry - places);
}

const struct python_place *simspt_python_place(uintptr_t address)
{
    uintptr_t index = address ^ PYTHON_ADDRESS;
    bool known = index < MAX_PLACES && __atomic_load_n(&places[index].ready, __ATOMIC_ACQUIRE);
    return known ? &places[index].place : NULL;
}

/* The code object keeps its attributes alive. */
static void *attribute(void *code, const char *name)
{
    void *value = py.PyObject_GetAttrString(code, name);
    py.Py_DecRef(value);
    return value;
}

static void *name_of(void *code)
{
    bool qualified = py.PyObject_HasAttrString(code, "co_qualname");
    return attribute(code, qualified ? "co_qualname" : "co_name");
}

/* From the end, as the qualified name follows the plain one and may be the same object. */
static int find_word(const uintptr_t *words, void *wanted)
{
    for (int i = CODE_WORDS - 1; i > 0; i--)
        if (words[i] == (uintptr_t)wanted) return i;
    return 0;
}

static void learn_layout(void *code)
{
    uintptr_t words[CODE_WORDS] = {0};
    struct readable known = {0};
    peek(words, (uintptr_t)code, sizeof words, &known);
    void *name = name_of(code);
    layout.name = find_word(words, name);
    layout.file = find_word(words, attribute(code, "co_filename"));
    ptrdiff_t text = py.PyUnicode_AsUTF8(name) - (const char *)name;
    if (!layout.name || !layout.file || (text != 40 && text != 48)) return;
    bool has_wide_copy = text == 48; /* Before 3.12. */
    layout.ascii_text = (int)text;
    layout.other_text = has_wide_copy ? 72 : 56;
    for (size_t i = 0; i < COUNT_OF(PATHS) && !layout.path; i++)
        if (follow(&PATHS[i], PATHS[i].hops, &known) == (uintptr_t)code)
            __atomic_store_n(&layout.path, &PATHS[i], __ATOMIC_RELEASE);
}

static void copy_string(char *into, size_t size, void *string)
{
    const char *text = py.PyUnicode_AsUTF8(string);
    strncpy(into, text ? text : "?", size - 1);
}

static bool is_of_library(const char *file)
{
    static const char *const WRAPPING[] = {"threading.py", "queue.py", "_base.py"};
    return simspt_is_among(basename(file), WRAPPING, COUNT_OF(WRAPPING))
        || strstr(file, "/asyncio/");
}

static struct entry *calling_line(void *frame)
{
    void *code = py.PyFrame_GetCode(frame);
    int line = py.PyFrame_GetLineNumber(frame);
    bool is_new;
    struct entry *entry = claim(key_of((uintptr_t)code, 0, line), &is_new);
    if (entry && is_new) {
        void *error[3];
        py.PyErr_Fetch(&error[0], &error[1], &error[2]);
        struct python_place *place = &entry->place;
        copy_string(place->function, sizeof place->function, name_of(code));
        copy_string(place->file, sizeof place->file, attribute(code, "co_filename"));
        place->line = line;
        entry->is_library = is_of_library(place->file);
        publish(entry);
        py.PyErr_Restore(error[0], error[1], error[2]);
        return entry; /* It keeps its reference, so that no other code gets this address. */
    }
    py.Py_DecRef(code);
    return entry;
}

uintptr_t simspt_python_caller(uintptr_t native)
{
    if (!simspt_find_python() || !py.Py_IsInitialized()) return native;
    int lock = py.PyGILState_Ensure();
    void *frame = py.PyEval_GetFrame();
    struct entry *entry = frame ? calling_line(frame) : NULL;
    if (entry && !layout.path && entry->logged_in != generation) simspt_learn_python();
    py.PyGILState_Release(lock);
    return entry ? address_of(entry) : native;
}

uintptr_t simspt_python_user(void)
{
    void *frame = py.PyEval_GetFrame();
    struct entry *entry = frame ? calling_line(frame) : NULL;
    for (int up = 0; entry && entry->is_library && up < MAX_LIBRARY_FRAMES; up++) {
        if (!(frame = py.PyFrame_GetBack(frame))) break;
        py.Py_DecRef(frame); /* It is running, which keeps it alive. */
        entry = calling_line(frame);
    }
    return entry ? address_of(entry) : 0;
}

bool simspt_learn_python(void)
{
    void *frame = py.PyEval_GetFrame(), *error[3];
    if (frame && !layout.path) {
        void *code = py.PyFrame_GetCode(frame);
        py.PyErr_Fetch(&error[0], &error[1], &error[2]);
        learn_layout(code);
        py.PyErr_Restore(error[0], error[1], error[2]);
        py.Py_DecRef(code);
    }
    return layout.path;
}

static char *put_utf8(char *end, uint32_t point)
{
    int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    *end++ = (char)(more ? 0xff80u >> more | point >> 6 * more : point);
    while (more--) *end++ = (char)(0x80 | (point >> 6 * more & 0x3f));
    return end;
}

/* A string holds characters of one, two or four bytes, as the bits of its state say. */
static void peek_string(char *into, size_t size, uintptr_t string, struct readable *known)
{
    uint8_t state = 0, raw[sizeof(struct python_place)] = {0};
    peek(&state, string + 32, 1, known);
    size_t width = state >> 2 & 7;
    if (width != 1 && width != 2 && width != 4) return;
    bool is_ascii = state & 0x40;
    uintptr_t text = string + (uintptr_t)(is_ascii ? layout.ascii_text : layout.other_text);
    peek(raw, text, sizeof raw, known);
    char *end = into;
    for (size_t at = 0; at + width <= sizeof raw && end + 5 < into + size; at += width) {
        uint32_t point = 0;
        memcpy(&point, raw + at, width);
        if (!point) break;
        end = put_utf8(end, point);
    }
}

uintptr_t simspt_place_of_code(uintptr_t code, struct readable *known)
{
    uintptr_t words[CODE_WORDS] = {0};
    if (!peek(words, code, sizeof words, known) || words[1] != (uintptr_t)py.PyCode_Type) return 0;
    /* One that was freed has no references, or the allocator's pointer in their place. */
    if (!(uint32_t)words[0] || (words[0] >> 32 && py.minor < 14)) return 0;
    int line;
    memcpy(&line, (const char *)words + layout.path->first_line, sizeof line);
    bool is_new;
    struct entry *entry = claim(key_of(words[layout.name], words[layout.file], line), &is_new);
    if (entry && is_new) {
        struct python_place *place = &entry->place;
        peek_string(place->function, sizeof place->function, words[layout.name], known);
        peek_string(place->file, sizeof place->file, words[layout.file], known);
        place->line = line;
        publish(entry);
    }
    return entry ? address_of(entry) : 0;
}

uintptr_t simspt_python_frame(struct readable *known)
{
    const struct path *path = __atomic_load_n(&layout.path, __ATOMIC_ACQUIRE);
    return path && py.Py_IsInitialized() ? follow(path, path->hops - 1, known) : 0;
}

static void on_fork_in_child(void) { generation++; }

__attribute__((constructor)) static void on_load(void)
{
    pthread_atfork(NULL, NULL, on_fork_in_child);
}
