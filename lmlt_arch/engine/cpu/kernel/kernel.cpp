// The fused CPU kernel's entry points, which native.py calls through ctypes.
// It includes neither Python's headers nor torch's, so one build serves every version of both.
#include "escanet.h"
#include "lmlt.h"
#include "training.h"

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

template <class Task>
static Status run(const Request* request) {
  if (request->version != VERSION) return OTHER_VERSION;
  try {
    const Job job(*request);
    Task{job}.compute();
    return job.is_finite ? DONE : NOT_FINITE;
  } catch (const std::bad_alloc&) {
    return OUT_OF_MEMORY;
  } catch (Status status) {
    return status;
  }
}

// These return a `Status`. They check every length before they write anything.
EXPORT int run_lmlt(const Request* request) { return run<Lmlt>(request); }
EXPORT int run_escanet(const Request* request) { return run<Escanet>(request); }
EXPORT int convolve(const Request* request) { return run<Convolution>(request); }
EXPORT int convolve_backward(const Request* request) { return run<WeightGradient>(request); }
EXPORT int attend(const Request* request) { return run<Attention<false>>(request); }
EXPORT int attend_backward(const Request* request) { return run<Attention<true>>(request); }

EXPORT uint32_t kernel_version() { return VERSION; }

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
