/* Processes whose work takes a set CPU time, in ms. The first argument chooses what they do. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <semaphore.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static inline __attribute__((always_inline)) void spin(double ms)
{
    struct timespec now;
    for (double until = 0, x = 1;;) {
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
        double time = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
        if (!until) until = time + ms;
        if (time >= until || x < 0) return;
        for (int turn = 0; turn < 20000; turn++) x = x * 0.999 + 1;
    }
}

#define WORK(name) __attribute__((noinline)) void name(double ms) { spin(ms); __asm__("# " #name); }
WORK(first)
WORK(second)
WORK(third)

#define IS(text) !strcmp(word, text)

/* `first` runs in a child that is started as `word` says, beside `second`. */
static void beside_child(char *self, const char *word, char *theirs, double own)
{
    char *arguments[] = {self, "work", "first", theirs, NULL}, command[4200];
    snprintf(command, sizeof command, "'%s' work first %s", self, theirs);
    pid_t child = 0;
    FILE *stream = IS("popen") ? popen(command, "r") : NULL;
    if (IS("fork") && !fork()) first(atof(theirs)), _exit(0);
    if (IS("exec") && !fork()) execv(self, arguments);
    if (IS("bare") && !fork()) execve(self, arguments, (char *[]){NULL});
    if (IS("vfork") && !vfork()) execv(self, arguments), _exit(1);
    if (IS("spawn")) posix_spawn(&child, self, NULL, NULL, arguments, environ);
    if (IS("system") && !fork()) _exit(system(command));
    second(own);
    if (stream) pclose(stream);
    else wait(NULL);
}

/* A child sends one byte after `first`. The parent awaits it as `word` says, after `second`. */
static void await_byte(const char *word, double theirs, double own)
{
    int ends[2];
    char byte = 0;
    sem_t *ready = mmap(NULL, sizeof *ready, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANON, -1, 0);
    sem_init(ready, 1, 0);
    struct sockaddr_un address = {AF_UNIX, "tree.socket"};
    if (IS("socketpair") ? socketpair(AF_UNIX, SOCK_STREAM, 0, ends) : pipe(ends)) exit(1);
    if (IS("socket")) {
        ends[0] = socket(AF_UNIX, SOCK_STREAM, 0);
        if (bind(ends[0], (void *)&address, sizeof address) || listen(ends[0], 1)) exit(1);
    }
    if (!fork()) {
        if (IS("socket")) connect(ends[1] = socket(AF_UNIX, SOCK_STREAM, 0), (void *)&address,
                                  sizeof address);
        first(theirs);
        _exit(IS("semaphore") ? sem_post(ready) : IS("end") ? 0 : write(ends[1], &byte, 1) != 1);
    }
    close(ends[1]);
    if (IS("socket")) ends[0] = accept(ends[0], NULL, NULL);
    second(own);
    struct epoll_event event = {EPOLLIN};
    int watcher = epoll_create1(0);
    epoll_ctl(watcher, EPOLL_CTL_ADD, ends[0], &event);
    if (IS("epoll")) epoll_wait(watcher, &event, 1, -1);
    if (IS("poll")) poll(&(struct pollfd){ends[0], POLLIN}, 1, -1);
    if (IS("semaphore") ? sem_wait(ready) : read(ends[0], &byte, 1) < 0) exit(1);
    third(own);
    wait(NULL);
}

static void work(const char *word, double ms)
{
    (IS("first") ? first : IS("second") ? second : third)(ms);
}

/* A stage of a pipeline, through stdio. It makes `count` blocks, or with 0 passes them on. */
static void stage(const char *name, double ms, size_t size, int count)
{
    char *block = calloc(size, 1);
    for (int done = 0; count ? done < count : fread(block, size, 1, stdin); done++) {
        work(name, ms);
        fwrite(block, size, 1, stdout);
        fflush(stdout);
    }
    free(block);
}

/* One long job and six short ones go to two workers: to the first that answers, or else in turn. */
static void dispatch(const char *word, double long_ms, double short_ms)
{
    enum { JOBS = 7 };
    struct pollfd workers[2];
    int next = 0, job, ends[2];
    for (int worker = 0; worker < 2; worker++, next++) {
        if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) exit(1);
        if (!fork()) {
            while (read(ends[1], &job, sizeof job) > 0 && job < JOBS) {
                job ? second(short_ms) : first(long_ms);
                if (write(ends[1], &job, sizeof job) < 0) break;
            }
            _exit(0);
        }
        workers[worker] = (struct pollfd){ends[0], POLLIN};
        if (write(ends[0], &next, sizeof next) < 0) exit(1);
    }
    while (next < JOBS + 2) {
        int worker = IS("any") ? poll(workers, 2, -1) && !workers[0].revents : next % 2;
        if (read(workers[worker].fd, &job, sizeof job) < 0) exit(1);
        if (write(workers[worker].fd, &next, sizeof next) < 0) exit(1);
        if (next++ >= JOBS) workers[worker].fd = -1;
    }
    while (wait(NULL) > 0) continue;
}

/* Four children at once, and then one long and six short ones in two slots. */
static void fill_slots(double long_ms, double short_ms)
{
    for (int child = 0; child < 4; child++)
        if (!fork()) _exit(0);
    while (wait(NULL) > 0) continue;
    for (int job = 0; job < 7; job++) {
        if (job >= 2) wait(NULL);
        if (!fork()) job ? second(short_ms) : first(long_ms), _exit(0);
    }
    while (wait(NULL) > 0) continue;
}

/* Two processes each do `first` three times, under one lock. */
static void take_turns(double ms)
{
    sem_t *lock = mmap(NULL, sizeof *lock, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANON, -1, 0);
    sem_init(lock, 1, 1);
    pid_t child = fork();
    for (int turn = 0; turn < 3; turn++) sem_wait(lock), first(ms), sem_post(lock);
    if (child) wait(NULL);
}

int main(int count, char **words)
{
    const char *word = words[1];
    if (IS("alone")) first(atof(words[2])), second(atof(words[3]));
    if (IS("work")) work(words[2], atof(words[3]));
    if (IS("work") && count > 4) close(creat(words[4], 0644));
    if (IS("child")) beside_child(words[0], words[2], words[3], atof(words[4]));
    if (IS("byte")) await_byte(words[2], atof(words[3]), atof(words[4]));
    if (IS("stage")) stage(words[2], atof(words[3]), (size_t)atoi(words[4]), atoi(words[5]));
    if (IS("dispatch")) dispatch(words[2], atof(words[3]), atof(words[4]));
    if (IS("slots")) fill_slots(atof(words[2]), atof(words[3]));
    if (IS("lock")) take_turns(atof(words[2]));
    return 0;
}
