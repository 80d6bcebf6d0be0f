// The fused CPU kernel's entry points, which native.py calls through ctypes.
// It includes neither Python's headers nor torch's, so one build serves every version of both.
#include "escanet.h"
#include "lmlt.h"
#include "training.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

template <class Task>
static int run(const Job& job) {
  try {
    Task{job}.compute();
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

// These return 0, or 1 when memory ran out.
EXPORT int run_lmlt(const Job* job) { return run<Lmlt>(*job); }
EXPORT int run_escanet(const Job* job) { return run<Escanet>(*job); }
EXPORT int convolve(const Job* job) { return run<Convolution>(*job); }
EXPORT int convolve_backward(const Job* job) { return run<WeightGradient>(*job); }
EXPORT int attend(const Job* job) { return run<Attention<false>>(*job); }
EXPORT int attend_backward(const Job* job) { return run<Attention<true>>(*job); }

// The last of `BUILDS` in native.py that this processor can run.
EXPORT int best_build() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
    return __builtin_cpu_supports("avx512bf16") ? 3 : 2;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 1;
#endif
  return 0;
}
