// The thread pool and the barrier of threads.h. XLA's own pool would not do, because all devices share
// it, and so it could not be bound to NUMA nodes.

#define _GNU_SOURCE

#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "vector.h"

// A waiting thread offers its core to others for this long before it sleeps. The next loop usually
// comes sooner, and a core that has gone idle is slow to return.
enum { SPIN_NANOSECONDS = 500000 };
enum { STACK_BYTES = 4 << 20, CPU_MASK_WORDS = 16 };

struct Device {
  _Alignas(64) atomic_long unclaimed;  // the grains of the running loop that no thread has taken yet
  atomic_long unfinished;
  Task *task;
  const void *context;
  long first, stop, grain, grains;

  _Alignas(64) atomic_bool at_barrier;
  Team *team;
  long number;
  long started;  // the number of workers
  pthread_t *workers;
  bool is_bound;
  unsigned long cpus[CPU_MASK_WORDS];
};

struct Team {
  long size, threads;  // devices, and the threads of each
  atomic_bool failed, closing;
  _Alignas(64) atomic_long arrived;  // at the present barrier
  atomic_long barriers;  // that were passed
  _Alignas(64) atomic_long sleepers;
  pthread_mutex_t lock;
  pthread_cond_t changed, passed;  // for the team's threads; for a thread outside the team
  Device devices[];
};

Device *device_of(Team *team, long number) { return team->devices + number; }
long threads_of(const Device *device) { return device->team->threads; }
bool has_failed(const Device *device) { return device->team->failed; }

// ---- Waiting ----

// Call this after any change that a thread may be waiting for.
static void wake(Team *team) {
  if (!team->sleepers) return;
  pthread_mutex_lock(&team->lock);
  pthread_mutex_unlock(&team->lock);
  pthread_cond_broadcast(&team->changed);
}

// The device whose loop a thread of `self` should work on, or NULL.
static Device *find_work(Device *self) {
  if (self->unclaimed) return self;
  for (long i = 1; i < self->team->size && self->at_barrier; i++) {
    Device *other = device_of(self->team, (self->number + i) % self->team->size);
    if (other->unclaimed) return other;
  }
  return NULL;
}

// Ranges shrink as the loop runs out, so that its threads finish together. The loop's fields are
// read only after the claim, since the loop cannot end while a range is claimed.
static void run_one_range(Device *owner) {
  long left = owner->unclaimed, taken = ceil_div(left, 2 * threads_of(owner));
  if (!left || !atomic_compare_exchange_strong(&owner->unclaimed, &left, left - taken)) return;
  long start = owner->first + (owner->grains - left) * owner->grain;
  owner->task(owner->context, start, min(start + taken * owner->grain, owner->stop));
  if ((owner->unfinished -= taken) == 0) wake(owner->team);
}

typedef bool Condition(const Device *self, long argument);

static void work_until(Device *self, Condition *is_done, long argument) {
  Team *team = self->team;
  for (long deadline = 0; !is_done(self, argument);) {
    Device *owner = find_work(self);
    if (owner) {
      run_one_range(owner);
      deadline = 0;
    } else if (!deadline) {
      deadline = nanoseconds() + SPIN_NANOSECONDS;
    } else if (nanoseconds() < deadline) {
      sched_yield();
    } else {
      pthread_mutex_lock(&team->lock);
      team->sleepers++;
      if (!is_done(self, argument) && !find_work(self)) pthread_cond_wait(&team->changed, &team->lock);
      team->sleepers--;
      pthread_mutex_unlock(&team->lock);
    }
  }
}

// ---- A thread's CPUs and floating-point mode ----

#ifdef __linux__
static void set_cpus(const void *cpus) { sched_setaffinity(0, sizeof(cpu_set_t), cpus); }
static void get_cpus(void *cpus) { sched_getaffinity(0, sizeof(cpu_set_t), cpus); }
#else
static void set_cpus(const void *cpus) {}
static void get_cpus(void *cpus) {}
#endif

// Denormal numbers are slow, and XLA's threads flush them. All threads must agree, or a result
// would depend on which of them computed it.
#ifdef __x86_64__
enum { FLUSH_DENORMALS = 0x8040 };
static unsigned long get_float_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(unsigned long mode) { __builtin_ia32_ldmxcsr(mode); }
#else
enum { FLUSH_DENORMALS = 1 << 24 };
static unsigned long get_float_mode(void) { return __builtin_arm_rsr64("fpcr"); }
static void set_float_mode(unsigned long mode) { __builtin_arm_wsr64("fpcr", mode); }
#endif

void run_as_device(Device *device, void (*function)(void *), void *argument) {
  unsigned long mode = get_float_mode(), cpus[CPU_MASK_WORDS] = {0};
  if (device->is_bound) get_cpus(cpus), set_cpus(device->cpus);
  set_float_mode(mode | FLUSH_DENORMALS);
  function(argument);
  set_float_mode(mode);
  if (device->is_bound) set_cpus(cpus);
}

// ---- Loops and barriers ----

static bool team_is_closing(const Device *self, long unused) { return self->team->closing; }
static void work_until_closing(void *self) { work_until(self, team_is_closing, 0); }

static void *worker_main(void *self) {
  run_as_device(self, work_until_closing, self);
  return NULL;
}

// If a thread cannot be created, the others do its work.
static void start_workers(Device *self, long wanted) {
  pthread_attr_t options;
  pthread_attr_init(&options);
  pthread_attr_setstacksize(&options, STACK_BYTES);
  while (self->started < wanted && !pthread_create(self->workers + self->started, &options, worker_main, self)) {
    self->started++;
  }
  pthread_attr_destroy(&options);
}

static bool loop_is_done(const Device *self, long unused) { return !self->unfinished; }

static void run_loop(Device *self, long first, long stop, long grain, Task *task, const void *context) {
  Team *team = self->team;
  long grains = ceil_div(stop - first, grain), workers = min(team->threads, grains) - 1;
  if (grains <= 0) return;
  if (grains == 1 || team->size * team->threads == 1) return task(context, first, stop);
  if (self->started < workers) start_workers(self, workers);
  self->task = task, self->context = context;
  self->first = first, self->stop = stop, self->grain = grain, self->grains = grains;
  self->unfinished = grains;
  self->unclaimed = grains;  // From here on, other threads may take part.
  wake(team);
  work_until(self, loop_is_done, 0);
}

void parallel_for(Device *device, long count, long grain, Task *task, const void *context) {
  run_loop(device, 0, count, grain, task, context);
}

void team_for(Device *device, long count, Task *task, const void *context) {
  long size = device->team->size;
  run_loop(device, count * device->number / size, count * (device->number + 1) / size, 1, task, context);
}

static void announce_progress(Team *team) {
  pthread_mutex_lock(&team->lock);
  pthread_mutex_unlock(&team->lock);
  pthread_cond_broadcast(&team->passed);
  wake(team);
}

static bool barrier_is_passed(const Device *self, long number) {
  return self->team->barriers > number || self->team->failed;
}

void barrier(Device *self) {
  Team *team = self->team;
  long number = team->barriers;
  if (++team->arrived == team->size) {
    team->arrived = 0;
    team->barriers++;
    return announce_progress(team);
  }
  self->at_barrier = true;
  work_until(self, barrier_is_passed, number);
  self->at_barrier = false;
}

// ---- For kernels/library.py ----

// Ends the team's programs, and releases every thread that waits for another.
EXPORTED void kjbert_fail(Team *team) {
  team->failed = true;
  announce_progress(team);
}

void *allocate(Device *device, long bytes) {
  void *memory = aligned_alloc(64, round_up(bytes + 1, 64));
  if (!memory) kjbert_fail(device->team);
  return memory;
}

EXPORTED bool kjbert_has_failed(const Team *team) { return team->failed; }

// Waits until the team has passed `count` barriers in all, or has failed. Returns how many it has passed.
EXPORTED long kjbert_wait_for_barriers(Team *team, long count) {
  pthread_mutex_lock(&team->lock);
  while (team->barriers < count && !team->failed) pthread_cond_wait(&team->passed, &team->lock);
  pthread_mutex_unlock(&team->lock);
  return team->barriers;
}

// Returns NULL if there is no memory.
EXPORTED Team *kjbert_new_team(long size, long threads) {
  long bytes = round_up(sizeof(Team) + size * (sizeof(Device) + threads * sizeof(pthread_t)), 64);
  Team *team = aligned_alloc(64, bytes);
  if (!team) return NULL;
  memset(team, 0, bytes);
  team->size = size, team->threads = threads;
  pthread_mutex_init(&team->lock, NULL);
  pthread_cond_init(&team->changed, NULL);
  pthread_cond_init(&team->passed, NULL);
  for (long i = 0; i < size; i++) {
    Device *device = device_of(team, i);
    device->team = team, device->number = i;
    device->workers = (pthread_t *)(team->devices + size) + i * threads;
  }
  return team;
}

// Binds a device's threads to `cpus`, a mask of 1,024 bits. Call it before the team's first program.
EXPORTED void kjbert_bind(Team *team, long number, const void *cpus) {
  Device *device = device_of(team, number);
  memcpy(device->cpus, cpus, sizeof device->cpus);
  device->is_bound = true;
}

EXPORTED void kjbert_free_team(Team *team) {
  team->closing = true;
  wake(team);
  for (Device *device = team->devices; device < team->devices + team->size; device++) {
    for (long i = 0; i < device->started; i++) pthread_join(device->workers[i], NULL);
  }
  free(team);
}
