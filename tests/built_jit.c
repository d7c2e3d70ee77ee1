/* Calls built_jit.py's functions through the C API. Every buffer has exactly its size. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "t.h"

#define CHECK(test)                                    \
  if (!(test)) {                                       \
    printf("line %d: %s\n", __LINE__, t_last_error()); \
    exit(1);                                           \
  }
#define FAILS(call, status, text) CHECK((call) == (status) && strstr(t_last_error(), text))

static DLTensor tensor(void* data, uint8_t type, int ndim, int64_t* shape) {
  return (DLTensor){data, {kDLCPU, 0}, ndim, {type, 64, 1}, shape, NULL, 0};
}

static int shared_jobs;

static void backwards(void* pool, void (*task)(void*, int), void* argument, int count) {
  (void)pool;
  shared_jobs++;
  while (count--) task(argument, count);
}

static void writes_in_place(void) {
  double us[] = {0, 0, 4, 0, 0};
  int64_t five = 5, three = 3, two = 2;
  DLTensor u = tensor(us, kDLFloat, 1, &five), strided = tensor(us, kDLFloat, 1, &three);
  strided.strides = &two;
  FAILS(t_smooth(NULL, &strided, 1), T_BAD_ARGUMENT, "u must be in C order");
  CHECK(!t_smooth(NULL, &u, -(1ll << 40)));
  CHECK(us[2] == 4);
  CHECK(!t_smooth(NULL, &u, 1) && us[1] == 1 && us[2] == 2 && !t_smooth(NULL, &u, -1));
  u.dtype.bits = 32;
  FAILS(t_smooth(NULL, &u, 1), T_NOT_BUILT, "float32");
}

static void sizes_from_numbers(void) {
  t_shape shape;
  size_t workspace = 1;
  CHECK(!t_ramp_infer(NULL, 3, true, &shape, &workspace) && shape.shape[0] == 3 && !workspace);
  double steps[5] = {0};
  int64_t two = 2;
  DLTensor out = tensor(steps, kDLFloat, 1, shape.shape);
  FAILS(t_ramp_out(NULL, 4, true, &out), T_BAD_SHAPE, "must have shape [4]");
  CHECK(!t_ramp_out(NULL, 3, true, &out) && steps[0] == 2 && steps[2] == 0);
  out.strides = &two;
  CHECK(!t_ramp_out(NULL, 3, false, &out) && steps[1] == 1 && steps[2] == 1 && steps[4] == 2);
}

static void sizes_from_data(void) {
  double xs[] = {5, 1, 7, 2}, highs[2];
  int64_t four = 4, one = 1, count;
  DLTensor x = tensor(xs, kDLFloat, 1, &four), blank = tensor(NULL, kDLFloat, 1, &four);
  t_shape shapes[2];
  FAILS(t_drain_infer(NULL, &blank, 3, shapes, NULL), T_BAD_ARGUMENT, "depends on the data");
  CHECK(!t_drain_infer(NULL, &x, 3, shapes, NULL) && shapes[0].shape[0] == 2 && xs[0] == 5);
  DLTensor high = tensor(highs, kDLFloat, 1, shapes[0].shape);
  DLTensor number = tensor(&count, kDLInt, 0, NULL);
  CHECK(!t_drain(NULL, &x, 3, &high, &number) && highs[1] == 7 && count == 2 && xs[2] == 3);
  high.shape = &one;
  FAILS(t_drain(NULL, &x, 0, &high, &number), T_BAD_DATA, "must have shape [4]");
}

static void threads_and_errors(t_context* context, int64_t columns) {
  int64_t shape[] = {64, columns}, *rows = calloc(64, 8);
  double *as = malloc(64 * columns * 8), *outs = malloc(64 * 8), sum;
  for (int64_t i = 0; i < 64 * columns; i++) as[i] = 1;
  DLTensor a = tensor(as, kDLFloat, 2, shape), row = tensor(rows, kDLInt, 1, shape);
  DLTensor out = tensor(outs, kDLFloat, 1, shape), total = tensor(&sum, kDLFloat, 0, NULL);
  CHECK(!t_gather(context, &a, &row, &out, &total) && sum == 128.0 * columns);
  rows[40] = 64;
  FAILS(t_gather(context, &a, &row, &out, &total), T_BAD_DATA, "IndexError: ops.py:");
  rows[40] = 1, as[columns] = -1e6;
  FAILS(t_gather(context, &a, &row, &out, &total), T_BAD_DATA, "Diverged: row <value> gave");
  out.data = as + 3;
  FAILS(t_gather(context, &a, &row, &out, &total), T_BAD_ARGUMENT, "out, which overlaps a");
  free(as), free(outs), free(rows);
}

int main(void) {
  writes_in_place();
  sizes_from_numbers();
  sizes_from_data();
  t_context own = {0}, theirs = {0};
  own.threads = theirs.threads = 3;
  theirs.parallel_for = backwards;
  threads_and_errors(&own, 5);
  threads_and_errors(&own, 9000);
  threads_and_errors(&theirs, 9000);
  CHECK(shared_jobs == 3);
  puts("ok");
  return 0;
}
