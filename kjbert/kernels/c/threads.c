// Shares a kernel's work out among its threads.

#include <stdlib.h>
#include <time.h>

#include "call.h"

// On the heap, since a helper may start only after the call has ended. It then finds no range.
struct Work {
  Call *call;
  Task *task;
  long size, grain, threads;
  atomic_long claimed, done, holders, recruited;
  Bell finished;
};

// Ranges shrink as the work runs out, so that the threads end together.
INLINE long range_end(const Work *work, long start) {
  return least(start + round_up(parts_of(work->size - start, 2 * work->threads), work->grain), work->size);
}

// Each thread wakes two more, once it holds a range: the call cannot end meanwhile.
static void recruit_two(Work *work) {
  for (long i = 0, helper; i < 2 && work->claimed < work->size; i++) {
    if ((helper = work->recruited++) >= work->threads - 1) return;
    work->holders++;
    recruit(work->call->crew, helper, work);
  }
}

static void claim_ranges(Work *work) {
  bool first = true;
  for (long start = work->claimed; start < work->size;) {
    long stop = range_end(work, start);
    if (!atomic_compare_exchange_weak(&work->claimed, &start, stop)) continue;
    if (first) recruit_two(work), first = false;
    work->task(work->call, start, stop);
    if ((work->done += stop - start) == work->size) ring(&work->finished);
    start = work->claimed;
  }
}

void let_go(Work *work) {
  if (--work->holders == 0) free(work);
}

void help(Work *work) {
  claim_ranges(work);
  let_go(work);
}

// For the benchmark, in nanoseconds of CPU time. While it is on, a caller runs all ranges itself, so
// that what a plan leaves serial can be measured on any number of cores.
EXPORTED struct {
  atomic_long on, forks, in_ranges;
  atomic_long path;  // the sum over the forks of the time of their busiest thread
  atomic_long longest_gap;  // between two forks
} kjbert_tally;

static long thread_time(void) {
  struct timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void tally(const Work *work) {
  static _Thread_local long round, last;
  long busy[work->threads], began = thread_time(), now = began, most = 0;
  if (round == kjbert_tally.on && now - last > kjbert_tally.longest_gap) kjbert_tally.longest_gap = now - last;
  memset(busy, 0, sizeof busy);
  for (long start = 0, stop; start < work->size; start = stop) {
    long idlest = 0, before = now;
    for (long i = 1; i < work->threads; i++) idlest = busy[i] < busy[idlest] ? i : idlest;
    work->task(work->call, start, stop = range_end(work, start));
    if ((busy[idlest] += (now = thread_time()) - before) > most) most = busy[idlest];
  }
  kjbert_tally.forks++, kjbert_tally.in_ranges += now - began, kjbert_tally.path += most;
  round = kjbert_tally.on, last = now;
}

static bool is_done(void *work) { return ((Work *)work)->done == ((Work *)work)->size; }

// The caller works too, and waits only for ranges that are under way: a busy crew cannot block it.
void share_out(Call *call, long size, long grain, Task *task) {
  long threads = least(least(call->threads, MOST_THREADS), parts_of(size, grain));
  if (kjbert_tally.on && threads > 1) return tally(&(Work){call, task, size, grain, threads});
  Work *work = threads > 1 ? malloc(sizeof *work) : NULL;
  if (!work) {
    if (size) task(call, 0, size);
    return;
  }
  *work = (Work){call, task, size, grain, threads, .holders = 1, .finished = BELL};
  claim_ranges(work);
  wait_until(&work->finished, is_done, work);
  let_go(work);
}
