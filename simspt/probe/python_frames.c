/* Walking a thread's Python frames, which only that thread changes. */
#include "frames.h"
#include "python.h"
#include "python_api.h"

/* Byte offsets in a frame, from this minor version on. */
static const struct frame_layout { int minor, previous, code, instruction, owner; } LAYOUTS[] = {
    {14, 8, 0, 56, 74}, {12, 8, 0, 56, 70}, {11, 48, 32, 56, 68},
    {10, 24, 32, 96}, {0, 24, 32, 104},
};

enum { OWNED_BY_C = 3, SIZE_IN_OBJECT = 16, SIZE_IN_TYPE = 32, LINE_BITS = 24 };

static const struct frame_layout *layout(void)
{
    const struct frame_layout *found = LAYOUTS;
    while (py.minor < found->minor) found++;
    return found;
}

static uintptr_t field(struct readable *known, uintptr_t object, int offset)
{
    uintptr_t value;
    return simspt_read_word(known, object + (uintptr_t)offset, &value) ? value : 0;
}

/* In bytes, or negative if the frame has not begun. */
static int running_instruction(struct readable *known, uintptr_t frame, uintptr_t code)
{
    uintptr_t held = field(known, frame, layout()->instruction);
    if (py.minor < 11) return (int)(py.minor == 10 ? 2 * held : held);
    uintptr_t offset = held - code - field(known, (uintptr_t)py.PyCode_Type, SIZE_IN_TYPE);
    return offset < 2 * field(known, code, SIZE_IN_OBJECT) ? (int)offset : -1;
}

/* The interpreter's function only reads the code's table, from its start. */
static uint64_t running_line(struct readable *known, uintptr_t frame, uintptr_t code,
                             uintptr_t place)
{
    static uint64_t lines[1 << 10]; /* key << LINE_BITS | line */
    int instruction = running_instruction(known, frame, code);
    if (instruction < 0) return 0;
    uint64_t hash = (place << 32 ^ code ^ (uint64_t)instruction << 45) * 0x9e3779b97f4a7c15;
    uint64_t *slot = &lines[hash >> 54], entry = __atomic_load_n(slot, __ATOMIC_RELAXED);
    if (entry >> LINE_BITS != hash >> LINE_BITS) {
        unsigned line = (unsigned)py.PyCode_Addr2Line((void *)code, instruction);
        entry = hash >> LINE_BITS << LINE_BITS | (line >> LINE_BITS ? 0 : line);
        __atomic_store_n(slot, entry, __ATOMIC_RELAXED);
    }
    return entry % (1 << LINE_BITS);
}

uintptr_t simspt_next_python_frame(uintptr_t *frame, struct readable *known, bool *ends_call)
{
    const struct frame_layout *at = layout();
    uintptr_t own = *frame, code = field(known, own, at->code) & ~(uintptr_t)3;
    uint8_t owner = at->owner ? (uint8_t)field(known, own, at->owner) : 1;
    *frame = field(known, own, at->previous);
    /* 3.11 marks the first frame of each call of its loop. Later ones put a stub before it. */
    *ends_call = owner >= (py.minor < 12 ? 1 : OWNED_BY_C);
    uintptr_t place = py.minor < 12 || !*ends_call ? simspt_place_of_code(code, known) : 0;
    return place ? place | running_line(known, own, code, place) << PYTHON_LINE_SHIFT : 0;
}

uintptr_t simspt_python_function(void)
{
    enum { MOST_STUBS = 3 };
    struct readable known = {0};
    uintptr_t frame = simspt_python_frame(&known), address = 0;
    bool ends_call;
    for (int left = MOST_STUBS; left-- && frame && !address;)
        address = simspt_next_python_frame(&frame, &known, &ends_call);
    return address & (PYTHON_ADDRESS | ((1 << PYTHON_LINE_SHIFT) - 1));
}

uintptr_t simspt_python_loop(void) { return (uintptr_t)py._PyEval_EvalFrameDefault; }
