/* Samples where a process's threads spend their CPU time, on machines that have no perf. See stacks.py. */
#define _GNU_SOURCE
#include <errno.h>
#include <execinfo.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

enum { DEPTH = 12, MAX_SAMPLES = 1 << 17 };

void *samples[MAX_SAMPLES][DEPTH];
atomic_int taken;

static void take(int signal) {
    (void)signal;
    int saved = errno, place = taken++;
    if (place < MAX_SAMPLES) backtrace(samples[place], DEPTH);
    errno = saved;
}

/* The timer runs on the thread's own CPU clock, so a thread that sleeps gives no samples. */
int follow(int thread) {
    /* The first call loads the unwinder, which a signal handler must not. */
    void *frame;
    backtrace(&frame, 1);
    struct sigaction action = {.sa_handler = take, .sa_flags = SA_RESTART};
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGPROF, ._sigev_un._tid = thread};
    struct itimerspec often = {{0, 1000000}, {0, 1000000}};
    timer_t timer;
    clockid_t its_clock = (clockid_t)(~(unsigned)thread << 3 | 6);
    return sigaction(SIGPROF, &action, 0) || timer_create(its_clock, &event, &timer) ||
           timer_settime(timer, 0, &often, 0);
}
