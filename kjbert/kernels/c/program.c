// Runs a list of kernels without XLA, as kernels/program.py records it.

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

static bool run_step(const Step *step, void *const *addresses, long threads, Crew *crew) {
  Array arrays[step->argument_count + step->result_count];
  for (long i = 0; i < step->argument_count + step->result_count; i++) {
    arrays[i] = step->operands[i].array;
    if (step->operands[i].slot >= 0) arrays[i].data = addresses[step->operands[i].slot];
  }
  Call call = {arrays, arrays + step->argument_count, step->attributes, step->argument_count,
               step->attribute_count, threads, crew};
  step->kernel(&call);
  return !call.out_of_memory;
}

// False if the memory ran out.
EXPORTED bool kjbert_run(const Step *steps, long count, void *const *addresses, long threads) {
  Crew *crew = hire();
  if (!crew) return false;
  long done = 0;
  while (done < count && run_step(steps + done, addresses, threads, crew)) done++;
  dismiss(crew);
  return done == count;
}
