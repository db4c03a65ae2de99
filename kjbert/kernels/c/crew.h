// The helper threads of one device, or of one run of a program.
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

enum { MOST_DEVICES = 1024 /* as --num_devices */, MOST_THREADS = 1024 };

typedef struct Call Call;
typedef void Kernel(Call *call);
typedef struct Work Work;
typedef struct Crew Crew;

// Either is NULL if the memory has run out.
Crew *crew_of_device(long device);
Crew *hire(void);  // one that no other program has, until it is dismissed
void dismiss(Crew *crew);

// Has helper 0, 1 ... call `help` on the work, or `let_go` in its place.
void recruit(Crew *crew, long helper, Work *work);
void help(Work *work);
void let_go(Work *work);

// Runs the kernel on the CPUs that the crew is bound to, if it is.
void at_home(Crew *crew, Kernel *kernel, Call *call);

// What one thread waits for, and others make come true.
typedef struct {
  atomic_bool asleep;
  pthread_mutex_t lock;
  pthread_cond_t rung;
} Bell;

#define BELL {false, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}
void wait_until(Bell *bell, bool (*holds)(void *), void *argument);
void ring(Bell *bell);
