// Runs a list of kernels without XLA, as kernels/program.py records it.
//
// Its helper threads live for one run and never sleep. A kernel on one short text takes some tens of
// microseconds, about as long as it takes to wake a thread.

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

#include "call.h"

// With a `slot` of 0 or more, the array lies at that one of the run's addresses.
typedef struct {
  Array array;
  long slot;
} Operand;

typedef struct {
  Kernel *kernel;
  const Operand *operands;  // the arguments, and then the results
  const Attribute *attributes;
  long argument_count, result_count, attribute_count;
} Step;

typedef struct Team Team;

typedef struct {
  _Alignas(64) Work *_Atomic offer;
  Team *team;
} Seat;

// On the heap and freed by the last to leave, since nobody waits for a helper to start or to end.
struct Team {
  long helpers;
  atomic_long holders;
  atomic_bool over;
  Seat seats[];
};

static void offer(void *team, long helper, Work *work) {
  Work *ignored = atomic_exchange(&((Team *)team)->seats[helper].offer, work);
  if (ignored) let_go(ignored);
}

static void leave(Team *team) {
  if (--team->holders == 0) free(team);
}

static void *serve(void *seat);

// Each helper starts two more, so that many start quickly. One that cannot start is done without.
static void start_helper(Team *team, long helper) {
  if (helper >= team->helpers || team->over) return;
  pthread_t thread;
  team->holders++;
  if (pthread_create(&thread, NULL, serve, team->seats + helper)) {
    team->holders--;
  } else {
    pthread_detach(thread);
  }
}

static void *serve(void *own) {
  Seat *seat = own;
  Team *team = seat->team;
  for (long i = 1; i <= 2; i++) start_helper(team, 2 * (seat - team->seats) + i);
  while (!team->over) {
    Work *work = seat->offer ? atomic_exchange(&seat->offer, NULL) : NULL;
    if (work) {
      help(work);
    } else {
      sched_yield();
    }
  }
  leave(team);
  return NULL;
}

static bool run_step(const Step *step, void *const *addresses, Team *team) {
  Array arrays[step->argument_count + step->result_count];
  for (long i = 0; i < step->argument_count + step->result_count; i++) {
    arrays[i] = step->operands[i].array;
    if (step->operands[i].slot >= 0) arrays[i].data = addresses[step->operands[i].slot];
  }
  Call call = {arrays, arrays + step->argument_count, step->attributes, step->argument_count,
               step->attribute_count, team->helpers + 1, offer, team};
  step->kernel(&call);
  return !call.out_of_memory;
}

// False if the memory ran out.
EXPORTED bool kjbert_run(const Step *steps, long count, void *const *addresses, long threads) {
  Team *team = aligned_alloc(64, sizeof(Team) + (threads - 1) * sizeof(Seat));
  if (!team) return false;
  team->helpers = threads - 1, team->holders = 1, team->over = false;
  for (long i = 0; i < team->helpers; i++) team->seats[i] = (Seat){NULL, team};
  start_helper(team, 0);
  long done = 0;
  while (done < count && run_step(steps + done, addresses, team)) done++;
  team->over = true;
  for (long i = 0; i < team->helpers; i++) offer(team, i, NULL);
  leave(team);
  return done == count;
}
