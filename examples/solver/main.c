/* Solves solver.py's problem with the built library, and then shows how an error arrives. */
#include <stdio.h>

#include "poisson.h"

enum { kRows = 40, kColumns = 60 };

static DLTensor tensor(void* data, uint8_t type, int ndim, int64_t* shape) {
  return (DLTensor){
      .data = data, .device = {kDLCPU, 0}, .ndim = ndim, .dtype = {type, 64, 1}, .shape = shape};
}

int main(void) {
  static double us[kRows][kColumns], sources[kRows][kColumns];
  for (int i = 0; i < kRows; i++)
    for (int j = 0; j < kColumns; j++) sources[i][j] = 1;
  int64_t shape[] = {kRows, kColumns};
  DLTensor u = tensor(us, kDLFloat, 2, shape), source = tensor(sources, kDLFloat, 2, shape);

  /* A number comes back in a tensor with no dimensions. */
  int64_t iterations;
  double norm;
  DLTensor out0 = tensor(&iterations, kDLInt, 0, NULL), out1 = tensor(&norm, kDLFloat, 0, NULL);
  if (poisson_solve(NULL, &u, &source, 1e-6, 1000, &out0, &out1) != POISSON_OK) {
    fprintf(stderr, "%s\n", poisson_last_error());
    return 1;
  }
  printf("%d iterations, residual %.1e, peak %.6f\n", (int)iterations, norm, us[20][30]);

  if (poisson_solve(NULL, &u, &source, 0, 3, &out0, &out1) != POISSON_BAD_DATA) return 1;
  printf("%s\n", poisson_last_error());
  return 0;
}
