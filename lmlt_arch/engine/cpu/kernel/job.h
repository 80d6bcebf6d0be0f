// One call: what it is handed, the checks on that, and its interruption.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <thread>

// KERNEL_VERSION comes from setup.py. It is a checksum of these files.
constexpr uint32_t VERSION = KERNEL_VERSION;

enum Status { DONE, OUT_OF_MEMORY, MISFIT, OTHER_VERSION, INTERRUPTED, NOT_FINITE };

inline void require(bool fits) {
  if (!fits) throw MISFIT;
}

// Mirrored by `_Request` in native.py.
struct Request {
  uint32_t version;  // first, so that it can be read whatever follows
  const float *weights, *input, *gradient;  // the gradient is of the output, in training.h
  float* output;
  size_t weights_size, input_size, gradient_size, output_size;  // in floats
  int batch, height, width, scale, blocks, threads;
  void (*openmp)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
  int (*interrupted)(float done);  // it is also told the share of the work that is done
  // In place of `output`: (batch, height, width, channels), rounded to integers of 1 or 2 bytes.
  // One or two channels are grey, and the alpha of two or four is left alone.
  void* canvas;
  size_t canvas_size;  // in bytes
  int canvas_channels, canvas_depth;
};

class Job : public Request {
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds PATIENCE{100};  // asking takes Python's lock

  const std::thread::id caller = std::this_thread::get_id();
  mutable Clock::time_point next_question = Clock::now() + PATIENCE;
  mutable std::atomic<bool> stop{false};

 public:
  mutable std::atomic<float> done{0};
  mutable std::atomic<bool> is_finite{true};  // what went into the canvas, where rounding would hide a NaN

  explicit Job(const Request& request) : Request(request) {
    require(batch > 0 && width > 0 && threads > 0 && height >= 0);
  }

  size_t pixels() const { return size_t(batch) * height * width; }

  void expect_sizes(size_t inputs, size_t outputs, size_t gradients = 0) const {
    require(inputs > 0 && input_size == inputs && output_size == outputs && gradient_size == gradients);
  }

  // A whole network takes and gives contiguous (batch, 3, height, width).
  const Job& of_images() const {
    require(scale > 0 && blocks > 0);
    const size_t upscaled = pixels() * scale * scale;
    expect_sizes(3 * pixels(), canvas ? 0 : 3 * upscaled);
    if (canvas)
      require(canvas_channels >= 1 && canvas_channels <= 4 && (canvas_depth == 1 || canvas_depth == 2) &&
              canvas_size == upscaled * canvas_channels * canvas_depth);
    return *this;
  }

  bool on_calling_thread() const { return std::this_thread::get_id() == caller; }

  // Every thread asks this between pieces of work.
  bool stopped() const {
    if (interrupted && !stop && on_calling_thread() && Clock::now() >= next_question) {
      stop = interrupted(done) != 0;
      next_question = Clock::now() + PATIENCE;
    }
    return stop;
  }
};
