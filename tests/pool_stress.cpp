// Several callers share the pool while its workers start, spin, sleep and wake.
#include <stdio.h>
#include <unistd.h>

#include "pool.h"

using namespace opsmith;

struct Job {
  int *visits, *busy, failing;
};

static int work(const void* context, i64 begin, i64 end, int thread) {
  const Job& job = *(const Job*)context;
  job.busy[thread]++;  // plain writes, so that a thread number in use twice is a race
  for (i64 i = begin; i < end; i++) job.visits[i]++;
  return begin <= job.failing && job.failing < end ? 7 : 0;
}

static void* call(void* wrong) {
  Host host{8, share_in_pool, nullptr};
  for (int round = 0; round < 3000; round++) {
    int visits[300] = {}, busy[8] = {}, items = 1 + round * 37 % 300;
    Job job{visits, busy, round % 5 ? -1 : items / 2};
    *(int*)wrong +=
        host.run(work, &job, items, round % 3 * 1e6, 1 + round % 8) != (job.failing < 0 ? 0 : 7);
    for (int i = 0; i < 300; i++) *(int*)wrong += visits[i] != (i < items);
    if (round % 100 == 0) usleep(500);
  }
  return nullptr;
}

int main() {
  pthread_t callers[3];
  int wrong[3] = {};
  for (int i = 0; i < 3; i++) pthread_create(callers + i, nullptr, call, wrong + i);
  for (pthread_t caller : callers) pthread_join(caller, nullptr);
  printf("%d wrong\n", wrong[0] + wrong[1] + wrong[2]);
}
