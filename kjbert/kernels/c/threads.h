// The threads that run a program.
//
// A team is the devices that run one program together, each on its own examples. A device is the
// thread that calls the program, and the worker threads that it starts. A device that waits for the
// others at a barrier helps them with their loops meanwhile.
#pragma once

#include <stdbool.h>
#include <time.h>

#define EXPORTED __attribute__((visibility("default")))

typedef struct Team Team;
typedef struct Device Device;

static inline long nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

Device *device_of(Team *team, long number);
long threads_of(const Device *device);

// Runs `task` on ranges that together cover 0 to `count`, and returns when all are done. Each range
// starts at a multiple of `grain`. No result may depend on the ranges, or on which thread runs one.
typedef void Task(const void *context, long start, long stop);
void parallel_for(Device *device, long count, long grain, Task *task, const void *context);

// The same for a loop that every device of the team calls: this one runs only its own slice.
void team_for(Device *device, long count, Task *task, const void *context);

// Waits until every device of the team has called it, or one has failed.
void barrier(Device *device);

// Returns aligned memory for `free`. If there is none, it returns NULL and the team has failed: its
// barriers no longer wait, and its programs stop.
void *allocate(Device *device, long bytes);
bool has_failed(const Device *device);

// Runs `function` in the calling thread as it would run in one of the device's workers: on the
// device's CPUs, and with denormal numbers flushed to zero.
void run_as_device(Device *device, void (*function)(void *), void *argument);
