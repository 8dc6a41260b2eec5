/* Once stripped, only the two entries have names. */
static volatile long sink;

__attribute__((noinline)) static void add(long turns) { while (turns--) sink += turns; }

__attribute__((noinline)) static void both(long turns)
{
    add(turns);
    while (turns--) sink ^= turns;
}

void first_entry(long turns) { both(turns), sink++; }

void second_entry(long turns) { add(turns), sink--; }
