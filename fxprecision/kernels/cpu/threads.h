// Sharing tasks among threads, each of which keeps its own scratch space.
#include <atomic>
#include <cstdlib>
#include <omp.h>

struct Scratch {
  float* data = nullptr;
  int64_t size = 0;
  ~Scratch() { free(data); }
  float* at_least(int64_t floats) {
    if (floats <= size) return data;
    free(data);
    data = (float*)aligned_alloc(64, round_up(floats * 4, 64));
    size = data ? floats : 0;
    if (data) memset(data, 0, floats * 4);
    return data;
  }
};

// Calls task(index, previous index on this thread, scratch); false if memory ran out.
template <class Task> static bool share(int64_t tasks, int threads, int64_t floats, Task task) {
  std::atomic<int64_t> next{0}, done{0};
  // A thread starts on the same task in every call, so a small weight stays in its cache.
  auto work = [&](int thread, int team) {
    static thread_local Scratch scratch;
    float* memory = scratch.at_least(floats);
    for (int64_t i = thread, previous = -1; memory && i < tasks; previous = i, i = team + next++, ++done)
      task(i, previous, memory);
  };
  if (threads > 1 && tasks > 1) {
#pragma omp parallel num_threads(threads)
    work(omp_get_thread_num(), omp_get_num_threads());
  } else {
    work(0, 1);
  }
  return done == tasks;
}
