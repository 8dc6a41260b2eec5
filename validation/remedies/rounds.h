/* With rounds=N, a program runs N times without its fix and N times with it, in turns. */
#ifndef ROUNDS_H
#define ROUNDS_H

static void in_turns(void (*run)(const char *fix), int prints) {
    int rounds = option("rounds", 0);
    if (!rounds) run("none");
    for (int turn = 0; turn < 2 * rounds; turn++) {
        double began = now_us();
        run(turn % 2 ? text_option("fix", "none") : "none");
        if (prints) printf("%s %.0f\n", turn % 2 ? "after" : "before", now_us() - began);
    }
}

#endif
