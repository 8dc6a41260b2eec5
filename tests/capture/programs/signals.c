/* Uses the sampler's signal in the ways that programs do. A failed check is the exit status. */
#define _GNU_SOURCE
#include <signal.h>
#include <simspt.h>
#include <time.h>

static volatile sig_atomic_t caught;
static volatile double sink;

static void on_plain(int number) { caught += number == SIGURG; }
static void on_detailed(int number, siginfo_t *info, void *context) { on_plain(info->si_signo); }

__attribute__((noinline)) static void burn(void)
{
    for (clock_t end = clock() + CLOCKS_PER_SEC / 40; clock() < end;)
        for (int i = 0; i < 20000; i++) sink += i;
}

int main(void)
{
    simspt_point("sampled from here");
    if (signal(SIGURG, on_plain) != SIG_DFL) return 1;
    burn();
    raise(SIGURG);
    if (caught != 1) return 2;

    struct sigaction detailed = {.sa_sigaction = on_detailed, .sa_flags = SA_SIGINFO}, former;
    if (sigaction(SIGURG, &detailed, &former) || former.sa_handler != on_plain) return 3;
    burn();
    raise(SIGURG);
    if (caught != 2) return 4;

    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    burn();
    if (sigtimedwait(&all, NULL, &(struct timespec){0}) != -1) return 5;
    simspt_point("done");
    return 0;
}
