// Threads that stay with one device. XLA's pool is shared by all, so it could not be bound to nodes.

#define _GNU_SOURCE

#include "crew.h"

#include <sched.h>
#include <stdlib.h>
#include <time.h>

#include "call.h"

// Before it sleeps, a thread offers its core to others for this many nanoseconds. The next fork
// mostly comes sooner, and a core that has gone idle is slow to return.
enum { PATIENCE = 500000 };

typedef struct {
  _Alignas(64) Work *_Atomic offer;
  Crew *crew;
  Bell bell;
} Seat;

struct Crew {
  atomic_bool hired, bound;
  atomic_long moves;  // how often `cpus` has changed
  unsigned long cpus[16];
  Seat *_Atomic seats[MOST_THREADS];
};

static Crew *_Atomic crews[2 * MOST_DEVICES];  // the devices', and then the programs'

static long nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

void wait_until(Bell *bell, bool (*holds)(void *), void *argument) {
  for (long end = nanoseconds() + PATIENCE; nanoseconds() < end; sched_yield()) {
    if (holds(argument)) return;
  }
  pthread_mutex_lock(&bell->lock);
  bell->asleep = true;
  while (!holds(argument)) pthread_cond_wait(&bell->rung, &bell->lock);
  bell->asleep = false;
  pthread_mutex_unlock(&bell->lock);
}

void ring(Bell *bell) {
  if (!bell->asleep) return;
  pthread_mutex_lock(&bell->lock);
  pthread_mutex_unlock(&bell->lock);
  pthread_cond_signal(&bell->rung);
}

// A child of `fork` has none of the threads.
static void forget_crews(void) { memset(crews, 0, sizeof crews); }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_crews); }

Crew *crew_of_device(long device) {
  if (crews[device]) return crews[device];
  Crew *none = NULL, *made = calloc(1, sizeof *made);
  if (!atomic_compare_exchange_strong(crews + device, &none, made)) free(made);
  return crews[device];
}

Crew *hire(void) {
  for (long i = 0;; i++) {
    Crew *crew = crew_of_device(MOST_DEVICES + i % MOST_DEVICES);
    if (!crew || !atomic_exchange(&crew->hired, true)) return crew;
  }
}

void dismiss(Crew *crew) { crew->hired = false; }

#ifdef __linux__
static void move_to(const void *cpus) { sched_setaffinity(0, sizeof(cpu_set_t), cpus); }
static void read_cpus(void *cpus) { sched_getaffinity(0, sizeof(cpu_set_t), cpus); }
#else
static void move_to(const void *cpus) {}
static void read_cpus(void *cpus) {}
#endif

// `cpus` is a mask of 1,024 bits. Unless they are `bound`, the threads may run on all of them again.
EXPORTED void kjbert_bind(long device, const void *cpus, bool bound) {
  Crew *crew = crew_of_device(device);
  if (!crew || !(bound || crew->bound)) return;
  memcpy(crew->cpus, cpus, sizeof crew->cpus);
  crew->bound = bound, crew->moves++;
}

// The caller is XLA's thread or Python's, so it gets its own CPUs back.
void at_home(Crew *crew, Kernel *kernel, Call *call) {
  if (!crew->bound) return kernel(call);
  typeof(crew->cpus) before = {0};
  read_cpus(before), move_to(crew->cpus);
  kernel(call);
  move_to(before);
}

static bool has_offer(void *seat) { return ((Seat *)seat)->offer; }

static void *serve(void *own) {
  Seat *seat = own;
  for (long moves = 0;;) {
    wait_until(&seat->bell, has_offer, seat);
    if (moves != seat->crew->moves) moves = seat->crew->moves, move_to(seat->crew->cpus);
    help(atomic_exchange(&seat->offer, NULL));
  }
}

// A thread that cannot start is done without.
static Seat *seat_of(Crew *crew, long helper) {
  Seat *none = NULL, *made = crew->seats[helper] ? NULL : aligned_alloc(64, sizeof *made);
  if (!made) return crew->seats[helper];
  *made = (Seat){NULL, crew, BELL};
  pthread_t thread;
  if (!atomic_compare_exchange_strong(crew->seats + helper, &none, made)) free(made);
  else if (!pthread_create(&thread, NULL, serve, made)) pthread_detach(thread);
  return crew->seats[helper];
}

void recruit(Crew *crew, long helper, Work *work) {
  Seat *seat = seat_of(crew, helper);
  Work *ignored = seat ? atomic_exchange(&seat->offer, work) : work;
  if (ignored) let_go(ignored);
  if (seat) ring(&seat->bell);
}
