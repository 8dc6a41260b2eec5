/* Each mode spends its time on call paths that the test knows. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#define OWN_FRAME __attribute__((noinline))
#define NO_TAIL_CALL __asm__ volatile("")

static volatile double sink;
static volatile int three = 3;

static double cpu_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

#define FOR_SECONDS(length) for (double end = cpu_seconds() + length; cpu_seconds() < end;)

static inline __attribute__((always_inline)) void inlined(int turns)
{
    for (int i = 0; i < turns; i++) /* inner loop */
        sink = sink * 0.5 + i;      /* hot line */
}

OWN_FRAME void leaf(double seconds)
{
    FOR_SECONDS(seconds)          /* outer loop */
        inlined(20000 * three);   /* inlined call */
}

OWN_FRAME void heavy(void) { leaf(0.05); NO_TAIL_CALL; }
OWN_FRAME void light(void) { leaf(0.025); NO_TAIL_CALL; }

OWN_FRAME void in_library(void)
{
    FOR_SECONDS(0.05) for (int i = 0; i < 9999; i++) sink = exp(sink * 1e-3);
}

/* Its frame is found through an expression. */
OWN_FRAME void realigned(int size)
{
    _Alignas(64) volatile char aligned[64], sized[size];
    aligned[0] = sized[0] = 1;
    leaf(0.05);
    sink = aligned[0] + sized[0];
}

OWN_FRAME void sleeper(void) { usleep(30000); NO_TAIL_CALL; }

/* As in OpenBLAS: a buffer that holds stale return addresses, and no register left alone. */
#define KERNEL(name, begin, end)                                                              \
    void name(long turns);                                                                    \
    __asm__(".text; .globl " #name "; .type " #name ", @function\n" #name ":\n" begin         \
            "sub $96, %rsp; mov %rbx, (%rsp); mov %rbp, 8(%rsp); mov %rsp, %rbx\n"            \
            "sub $9000, %rsp; and $-4096, %rsp; mov %rdi, %rbp\n"                             \
            "1: mov $9, %eax\n 2: imul %rcx, %rcx; dec %eax; jg 2b; dec %rbp; jle 3f; jmp 1b\n" \
            "3: mov %rbx, %rsp; mov (%rsp), %rbx; mov 8(%rsp), %rbp; add $96, %rsp; ret\n"    \
            end ".size " #name ", . - " #name);
KERNEL(without_table, "", "")
KERNEL(with_wrong_table, ".cfi_startproc\n", ".cfi_endproc\n")

OWN_FRAME void litter(int depth)
{
    if (depth) litter(depth - 1);
    NO_TAIL_CALL;
}

OWN_FRAME void driver(void (*kernel)(long))
{
    volatile char sized[three]; /* So its own caller is found through a register. */
    FOR_SECONDS(0.05) litter(800), kernel(9999), sized[0] = 0;
}

OWN_FRAME void odd(int depth, double seconds);

OWN_FRAME void even(int depth, double seconds)
{
    if (!depth) leaf(seconds);
    else if (rand() % 2) odd(depth - 1, seconds);
    else even(depth - 1, seconds);
    NO_TAIL_CALL;
}

OWN_FRAME void odd(int depth, double seconds) { even(depth, seconds); NO_TAIL_CALL; }

OWN_FRAME void handler(int number) { leaf(0.05); NO_TAIL_CALL; }

OWN_FRAME void interrupted(void)
{
    sigaltstack(&(stack_t){malloc(1 << 18), 0, 1 << 18}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_ONSTACK}, NULL);
    raise(SIGUSR1);
    NO_TAIL_CALL;
}

static jmp_buf landing;

OWN_FRAME void jumper(void) { longjmp(landing, 1); }

OWN_FRAME void jumps(void)
{
    FOR_SECONDS(0.05)
        for (volatile int i = 0; i < 9999; i++)
            if (!setjmp(landing)) jumper();
}

OWN_FRAME void coroutine(void) { leaf(0.05); NO_TAIL_CALL; }

OWN_FRAME void switches(void)
{
    ucontext_t back, other;
    getcontext(&other);
    other.uc_stack = (stack_t){malloc(1 << 18), 0, 1 << 18}, other.uc_link = &back;
    makecontext(&other, coroutine, 0);
    swapcontext(&back, &other);
}

OWN_FRAME void *reloads(void *library)
{
    FOR_SECONDS(0.15) {
        void *handle = dlopen(library, RTLD_NOW);
        ((void (*)(long))dlsym(handle, "first_entry"))(30000);
        dlclose(handle);
    }
    return NULL;
}

OWN_FRAME void share(void) { leaf(0.03); NO_TAIL_CALL; }

OWN_FRAME void spawn(int depth)
{
    if (!depth) leaf(0.0005);
    for (int i = 0; i < 2 * !!depth; i++) {
#pragma omp task
        { spawn(depth - 1); NO_TAIL_CALL; }
    }
}

OWN_FRAME void solve(void)
{
#pragma omp parallel num_threads(2)
    { share(); NO_TAIL_CALL; }
#pragma omp parallel num_threads(2)
#pragma omp single
    { spawn(6); NO_TAIL_CALL; }
    NO_TAIL_CALL;
}

int main(int count, char **arguments)
{
    const char *mode = arguments[1];
    if (!strcmp(mode, "plain")) {
        for (int step = 0; step < three; step++) { /* steps */
            heavy();                               /* heavy call */
            light();
        }
        in_library(), realigned(three), sleeper();
    } else if (!strcmp(mode, "hard")) {
        driver(without_table), driver(with_wrong_table), interrupted(), jumps();
        for (int i = 0; i < 100; i++) even(300, 0.0005);
    } else if (!strcmp(mode, "deep")) {
        even(30000, 0.1);
    } else if (!strcmp(mode, "coroutine")) {
        switches(), heavy();
    } else if (!strcmp(mode, "team")) {
        solve();
    } else if (!strcmp(mode, "reload")) {
        pthread_t other;
        pthread_create(&other, NULL, reloads, arguments[2]);
        reloads(arguments[2]);
        pthread_join(other, NULL);
    } else {
        void *library = dlopen(arguments[2], RTLD_NOW);
        FOR_SECONDS(0.1) ((void (*)(long))dlsym(library, "first_entry"))(300000);
        FOR_SECONDS(0.05) ((void (*)(long))dlsym(library, "second_entry"))(300000);
    }
    puts("done");
}
