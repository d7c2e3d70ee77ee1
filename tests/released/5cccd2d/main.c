/* Adds a row of ones to a new state twice, and prints the first total. */
#include <stdio.h>
#include <stdlib.h>

#include "tally.h"

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  float x[32], total[16];
  int64_t rows[] = {1, 32}, columns[] = {16};
  for (int k = 0; k < 32; k++) x[k] = 1;
  DLTensor in = {x, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, rows};
  DLTensor out = {total, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, columns};
  void* state = malloc(tally_state_bytes());
  if (tally_load_weights(argv[1]) || tally_state_init(state) ||
      tally_add_out(NULL, state, &in, &out) || tally_add_out(NULL, state, &in, &out))
    return fprintf(stderr, "%s\n", tally_last_error()), 1;
  return printf("%f\n", total[0]) < 0;
}
