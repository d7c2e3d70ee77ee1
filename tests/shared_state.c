/* Three threads make 1,000 calls each on one state, which counts them. A call that finds the state
 * in use is tried again. */
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "counter.h"

static char* state;
static float x[4096][2];

static void* call(void* result) {
  int64_t rows[] = {4096, 2}, three[] = {3};
  const DLTensor in = {x, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, rows};
  DLTensor out = {result, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, three};
  for (int done = 0; done < 1000;) {
    const counter_status status = counter_forward_out(NULL, state, &in, &out);
    if (status == COUNTER_OK) done++;
    else if (status == COUNTER_BUSY) sched_yield();
    else fprintf(stderr, "%s\n", counter_last_error()), exit(1);
  }
  return NULL;
}

int main(int argc, char** argv) {
  state = (char*)malloc(counter_state_bytes() + 1) + 1; /* it need not be aligned */
  if (argc != 2 || counter_load_weights(argv[1]) || counter_state_init(state)) return 1;
  pthread_t threads[3];
  float results[3][3], most = 0;
  for (int k = 0; k < 3; k++) pthread_create(threads + k, NULL, call, results[k]);
  for (int k = 0; k < 3; k++) {
    pthread_join(threads[k], NULL);
    if (results[k][2] > most) most = results[k][2];
  }
  return printf("%.0f\n", most) < 0;
}
