// Runs the fused kernel on files, without Python: under a sanitizer, or an emulator.
// Arguments: entry output_size batch height width scale blocks threads openmp|own go|stop
// channels depth. With a depth of 1 or 2 bytes, the output is a canvas.
#include <fstream>
#include <map>
#include <string>

#ifdef AGAINST_LIBRARY  // one that setup.py built, for another machine
#include <cmath>
#include <vector>

#include "../lmlt_arch/engine/cpu/kernel/job.h"
using Entry = int(const Request*);
extern "C" Entry run_lmlt, run_escanet, convolve, convolve_backward, attend, attend_backward;
constexpr decltype(Request::openmp) openmp = nullptr;
constexpr Entry* race = nullptr;
#else
#include "../lmlt_arch/engine/cpu/kernel/kernel.cpp"

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#else
static void __tsan_acquire(void*) {}
static void __tsan_release(void*) {}
#endif

extern "C" void GOMP_parallel(void (*work)(void*), void* data, unsigned threads, unsigned flags);

// The sanitizer cannot see into libgomp, so it is told of the fork and the join, and nothing else.
static void openmp(void (*work)(void*), void* data, unsigned threads, unsigned flags) {
  static struct { void (*work)(void*); void* data; char fork, join; } team;
  team.work = work, team.data = data;
  __tsan_release(&team.fork);
  GOMP_parallel([](void*) {
    __tsan_acquire(&team.fork);
    team.work(team.data);
    __tsan_release(&team.join);
  }, nullptr, threads, flags);
  __tsan_acquire(&team.join);
}

// A race on purpose, to show that one would be seen.
struct Race {
  const Job& job;
  void compute() const {
    on_threads(job, job.threads, [&](int thread) { job.output[0] = float(thread); });
  }
};
static int race(const Request* request) { return run<Race>(request); }
#endif

static std::vector<float> read_floats(const char* name) {
  std::ifstream file(name, std::ios::binary | std::ios::ate);
  std::vector<float> values(size_t(file.tellg()) / sizeof(float));
  file.seekg(0).read(reinterpret_cast<char*>(values.data()), values.size() * sizeof(float));
  return values;
}

int main(int, char** argv) {
  const std::map<std::string, int (*)(const Request*)> entries{
      {"run_lmlt", run_lmlt}, {"run_escanet", run_escanet}, {"convolve", convolve},
      {"attend", attend},     {"attend_backward", attend_backward}, {"convolve_backward", convolve_backward},
      {"race", race}};
  const auto number = [&](int i) { return std::stoi(argv[i]); };
  const std::vector<float> weights = read_floats("weights"), input = read_floats("input");
  const std::vector<float> gradient = read_floats("gradient");
  const int channels = number(11), depth = number(12);
  std::vector<float> output(depth ? 0 : number(2), NAN);
  std::vector<char> canvas(number(2) * depth);
  const Request request{
      VERSION, weights.data(), input.data(), gradient.data(), output.data(),
      weights.size(), input.size(), gradient.size(), output.size(),
      number(3), number(4), number(5), number(6), number(7), number(8),
      argv[9] == std::string("openmp") ? openmp : nullptr,
      argv[10] == std::string("stop") ? +[](float) { return 1; } : +[](float) { return 0; },
      depth ? canvas.data() : nullptr, canvas.size(), channels, depth};
  const int status = entries.at(argv[1])(&request);
  std::ofstream("output", std::ios::binary)
      .write(reinterpret_cast<char*>(output.data()), output.size() * sizeof(float))
      .write(canvas.data(), canvas.size());
  return status;
}
