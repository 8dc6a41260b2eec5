/* A step of a build or a stage of a pipeline, which LEFT=0.25 makes four times as fast. */
#include <stdio.h>
#include <stdlib.h>

__attribute__((noinline)) unsigned long scramble(unsigned long value, long turns)
{
    while (turns--) value = value * value * 6364136223846793005 + 1442695040888963407 + (value >> 7);
    return value;
}

/* With a file to write, it scrambles once. Otherwise it does so for each line of its input. */
int main(int count, char **words)
{
    long turns = (long)(atof(words[1]) * atof(getenv("LEFT") ? getenv("LEFT") : "1"));
    char line[256];
    if (count > 2) {
        unsigned long value = scramble(1, turns);
        FILE *file = fopen(words[2], "w");
        return fprintf(file, "unsigned long table = %luUL;\n", value) < 0 || fclose(file);
    }
    while (fgets(line, sizeof line, stdin)) printf("%020lu\n", scramble(atol(line), turns));
    return 0;
}
