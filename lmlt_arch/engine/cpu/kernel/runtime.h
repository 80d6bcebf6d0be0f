// Memory and threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#elif defined(_WIN32)
#include <malloc.h>
#endif

#include "job.h"
#include "simd.h"

constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

#ifdef _WIN32
inline void* allocate(size_t unit, size_t size) { return _aligned_malloc(size, unit); }
inline void release(void* memory) { _aligned_free(memory); }
#else
inline void* allocate(size_t unit, size_t size) {
  void* memory;
  return posix_memalign(&memory, unit, size) ? nullptr : memory;
}
inline void release(void* memory) { std::free(memory); }
#endif

// Uninitialised floats, with a margin at both ends for vectors that reach past the data.
class Buffer {
 public:
  explicit Buffer(size_t floats) {
    constexpr size_t HUGE_PAGE = 2 << 20;
    const size_t bytes = (floats + 2 * MARGIN) * sizeof(float);
    const bool huge = bytes >= HUGE_PAGE / 4;
    const size_t unit = huge ? HUGE_PAGE : 64, size = (bytes + unit - 1) / unit * unit;
    void* memory = allocate(unit, size);
    if (!memory) throw std::bad_alloc();
    memory_.reset(static_cast<float*>(memory));
#ifdef MADV_HUGEPAGE
    if (huge) madvise(memory, size, MADV_HUGEPAGE);  // page faults would rival the arithmetic
#endif
  }
  operator float*() const { return memory_.get() + MARGIN; }

 private:
  static constexpr size_t MARGIN = 32;
  struct Free {
    void operator()(float* memory) const { release(memory); }
  };
  std::unique_ptr<float, Free> memory_;
};

// Calls work(thread) on up to `threads` threads. They are torch's where it lends them: those spin
// between its operators, so they start at once, and would slow any others down.
// This one always takes part, as thread 0, since it alone can notice an interruption.
template <class Work>
void on_threads(const Job& job, int threads, Work work) {
  if (job.openmp) {
    std::atomic<int> joined{0};
    auto member = [&] {
      if (const int thread = job.on_calling_thread() ? 0 : ++joined; thread < threads) work(thread);
    };
    // The whole team, or OpenMP would end the spare threads and start them again later.
    job.openmp([](void* data) { (*static_cast<decltype(member)*>(data))(); }, &member, job.threads, 0);
  } else {
    std::vector<std::thread> others;
    others.reserve(threads);
    try {
      for (int thread = 1; thread < threads; thread++) others.emplace_back(work, thread);
    } catch (const std::system_error&) {  // those that did start share all the work
    }
    work(0);
    for (auto& other : others) other.join();
  }
  if (job.stopped()) throw INTERRUPTED;
}

// Calls work(item, thread) once for each item.
template <class Work>
void for_each_item(const Job& job, int threads, int items, Work work) {
  std::atomic<int> next{0};
  on_threads(job, std::min(threads, items), [&](int thread) {
    for (int item; !job.stopped() && (item = next++) < items;) work(item, thread);
  });
}
