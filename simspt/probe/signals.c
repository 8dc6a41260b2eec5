/* Sharing the sampler's signal with the program, which must never see a sample.
 *
 * PETSc, for one, installs a fatal handler for it. So the probe's handler stays in place and passes
 * on what no timer sent. Nor may a sample stay pending, for sigwait or sigsuspend to find. */
#include "probe.h"

/* With _GNU_SOURCE the headers declare neither, but strict ISO C turns `signal` into the first. */
sighandler_t __sysv_signal(int, sighandler_t);
sighandler_t bsd_signal(int, sighandler_t);

#define EACH_FUNCTION(X) \
    X(sigaction) X(signal) X(__sysv_signal) X(bsd_signal) X(sigprocmask) X(pthread_sigmask)

#define DECLARE(name) __typeof__(name) *name;
static struct { EACH_FUNCTION(DECLARE) } next;

static void (*on_sample)(const siginfo_t *, void *); /* NULL until the signal is taken. */
static struct sigaction programs;

/* Early, as a search is not safe in a signal handler. */
__attribute__((constructor)) static void find_all(void)
{
#define FIND(name) if (!next.name) next.name = simspt_find_next(#name);
    EACH_FUNCTION(FIND)
}

static bool is_function(const struct sigaction *action)
{
    return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
}

static void dispatch(int number, siginfo_t *info, void *context)
{
    if (info->si_code == SI_TIMER || (POLL_IN <= info->si_code && info->si_code <= POLL_HUP)) {
        on_sample(info, context);
        return;
    }
    struct sigaction action = programs;
    if (!is_function(&action)) return;
    if (action.sa_flags & SA_RESETHAND) programs.sa_handler = SIG_DFL;
    if (action.sa_flags & SA_SIGINFO) action.sa_sigaction(number, info, context);
    else action.sa_handler(number);
}

static int install(void)
{
    struct sigaction own = {.sa_sigaction = dispatch, .sa_mask = programs.sa_mask};
    own.sa_flags = SA_SIGINFO | SA_RESTART | (programs.sa_flags & SA_ONSTACK);
    return next.sigaction(SAMPLE_SIGNAL, &own, NULL);
}

bool simspt_take_signal(void (*handler)(const siginfo_t *, void *))
{
    find_all();
    struct sigaction present;
    next.sigaction(SAMPLE_SIGNAL, NULL, &present);
    if (present.sa_sigaction != dispatch) {
        simspt_prepare_unwinding();
        programs = present;
        on_sample = handler;
        if (install()) return false;
    }
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, SAMPLE_SIGNAL);
    return !next.pthread_sigmask(SIG_UNBLOCK, &only, NULL);
}

EXPORT int sigaction(int number, const struct sigaction *wanted, struct sigaction *former)
{
    if (!next.sigaction) find_all();
    if (number != SAMPLE_SIGNAL || !on_sample) return next.sigaction(number, wanted, former);
    struct sigaction before = programs;
    if (wanted) programs = *wanted;
    if (former) *former = before;
    return install();
}

#define SET_HANDLER(name, flags)                                                      \
    EXPORT sighandler_t name(int number, sighandler_t handler)                        \
    {                                                                                 \
        if (!next.name) find_all();                                                   \
        if (number != SAMPLE_SIGNAL || !on_sample) return next.name(number, handler); \
        sighandler_t former = programs.sa_handler;                                    \
        programs = (struct sigaction){.sa_handler = handler, .sa_flags = flags};      \
        return install() ? SIG_ERR : former;                                          \
    }

SET_HANDLER(signal, SA_RESTART)
SET_HANDLER(bsd_signal, SA_RESTART)
SET_HANDLER(__sysv_signal, (int)SA_RESETHAND)

#define SET_MASK(name)                                                 \
    EXPORT int name(int how, const sigset_t *wanted, sigset_t *former) \
    {                                                                  \
        if (!next.name) find_all();                                    \
        if (!wanted || how == SIG_UNBLOCK || !on_sample)               \
            return next.name(how, wanted, former);                     \
        sigset_t others = *wanted;                                     \
        sigdelset(&others, SAMPLE_SIGNAL);                             \
        return next.name(how, &others, former);                        \
    }

SET_MASK(sigprocmask)
SET_MASK(pthread_sigmask)
