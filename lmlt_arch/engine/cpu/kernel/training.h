// The two layers that cost a CPU's training step most, each on its own and channels-last.
#pragma once

#include "conv.h"
#include "lhsb.h"

// to[column][row] = from[row][column]
inline void transpose(const float* from, int from_step, float* to, int to_step, int rows, int columns) {
  const int whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (int row = 0; row < whole_rows; row += 4)
    for (int column = 0; column < whole_columns; column += 4)
      transpose_4x4(from + row * from_step + column, from_step, to + column * to_step + row, to_step);
  for (int row = 0; row < rows; row++)
    for (int column = row < whole_rows ? whole_columns : 0; column < columns; column++)
      to[column * to_step + row] = from[row * from_step + column];
}

inline size_t pixel(const Job& job, int image, int y, int x) {
  return (size_t(image) * job.height + y) * job.width + x;
}

// The frame of the input's band whose corner is at (top, left).
inline void read_frame(const Job& job, int channels, int image, int top, int left, float* frame) {
  const int first = std::max(left - 1, 0), last = std::min(left + RUN + 1, job.width);
  std::fill_n(frame, (BAND + 2) * channels * FRAME, 0.0f);
  for (int y = std::max(top - 1, 0); y < std::min(top + BAND + 1, job.height); y++)
    transpose(job.input + pixel(job, image, y, first) * channels, channels,
              frame + (y - top + 1) * channels * FRAME + first - left + 1, FRAME, last - first, channels);
}

// A 3x3 convolution, from and to (batch, height, width, channels).
struct Convolution {
  const Job& job;
  Weights weights{job};
  const Winograd layer{weights, ANY, ANY};

  void compute() const {
    weights.expect_end();
    job.expect_sizes(job.pixels() * layer.inputs, job.pixels() * layer.outputs);
    const int bands = divide_up(job.height, BAND), outputs = layer.outputs;
    const size_t frame_size = size_t(BAND + 2) * layer.inputs * FRAME;
    const size_t each = frame_size + layer.scratch_size() + size_t(BAND) * outputs * RUN;
    const Buffer memory(job.threads * each);
    for_each_item(job, job.threads, job.batch * bands, [&](int item, int thread) {
      float *frame = memory + thread * each, *points = frame + frame_size, *band = points + layer.scratch_size();
      for (int image = item / bands, top = item % bands * BAND, left = 0; left < job.width; left += RUN) {
        read_frame(job, layer.inputs, image, top, left, frame);
        layer.apply<false>(frame, band, points);
        for (int y = 0; y < std::min(BAND, job.height - top); y++)
          for (int x = 0; x < 4; x++)  // every fourth pixel, as those are neighbours in tile order
            transpose(band + y * outputs * RUN + tile_order(x), RUN, job.output + pixel(job, image, top + y, left + x) * outputs,
                      4 * outputs, outputs, (std::min(RUN, job.width - left) - x + 3) / 4);
      }
    });
  }
};

// The gradient of that convolution's weights at Winograd's points: [image][36][input][padded output].
// One for each image, so that the sum does not depend on how the threads shared the work.
struct WeightGradient {
  const Job& job;
  Weights weights{job};
  const Winograd layer{weights, ANY, ANY};
  const int inputs = layer.inputs, padded = divide_up(layer.outputs, 32) * 32;
  const int slope_step = TILES * padded + 16;  // off a power of two, for the cache

  void compute() const {
    const size_t frame_size = size_t(BAND + 2) * inputs * FRAME, point = size_t(inputs) * padded;
    weights.expect_end();
    job.expect_sizes(job.pixels() * inputs, point * 36 * job.batch, job.pixels() * layer.outputs);
    const size_t each = frame_size + layer.scratch_size() + 36 * slope_step + 16 * padded;
    const Buffer memory(job.threads * each);
    for_each_item(job, job.threads, job.batch, [&](int image, int thread) {
      float *frame = memory + thread * each, *points = frame + frame_size, *slopes = points + layer.scratch_size();
      for (int top = 0; top < job.height; top += BAND)
        for (int left = 0; left < job.width; left += RUN) {
          read_frame(job, inputs, image, top, left, frame);
          layer.transform_input(frame, points);
          for (int t = 0; t < TILES; t++)
            transform_tile(image, top + t / 16 * 4, left + t % 16 * 4, slopes + 36 * slope_step, slopes + t * padded);
          for (int p = 0; p < 36; p++)
            multiply<TILES>({points + p * layer.point_step(), 1, TILES, slopes + p * slope_step, padded,
                             job.output + (image * 36 + p) * point, padded, nullptr, top || left}, inputs);
        }
    });
  }

  // Here the lanes hold channels.
  void transform_tile(int image, int top, int left, float* tile, float* slopes) const {
    std::fill_n(tile, 16 * padded, 0.0f);
    for (int y = top; y < std::min(top + 4, job.height); y++)
      for (int x = left; x < std::min(left + 4, job.width); x++)
        copy(tile + (y % 4 * 4 + x % 4) * padded, job.gradient + pixel(job, image, y, x) * layer.outputs, layer.outputs);
    for (int c = 0; c < padded; c += LANES) {
      Vec in[4], rows[4][6], out[6];
      UNROLL for (int y = 0; y < 4; y++) {
        UNROLL for (int x = 0; x < 4; x++) in[x] = load(tile + (y * 4 + x) * padded + c);
        back_to_points(in, rows[y]);
      }
      UNROLL for (int j = 0; j < 6; j++) {
        UNROLL for (int y = 0; y < 4; y++) in[y] = rows[y][j];
        back_to_points(in, out);
        UNROLL for (int i = 0; i < 6; i++) store(slopes + (i * 6 + j) * slope_step + c, out[i]);
      }
    }
  }

  // The transpose of `from_points`.
  static INLINE void back_to_points(const Vec* d, Vec* out) {
    const Vec even_a = d[0] + A * A * d[2], odd_a = A * d[1] + A * A * A * d[3];
    const Vec even_b = d[0] + B * B * d[2], odd_b = B * d[1] + B * B * B * d[3];
    out[0] = d[0], out[5] = d[3];
    out[1] = even_a + odd_a, out[2] = even_a - odd_a;
    out[3] = even_b + odd_b, out[4] = even_b - odd_b;
  }
};

// softmax(q k^T / sqrt(c)) v in `batch` windows, with c = `width`. An input pixel holds q, k and v.
// An output pixel gets the result, or going BACKWARD, their gradients.
template <bool BACKWARD>
struct Attention {
  const Job& job;
  const int c = job.width, inputs = 3 * c, outputs = (BACKWARD ? 3 : 1) * c;

  void compute() const {
    const size_t pixels = size_t(job.batch) * RUN;
    job.expect_sizes(pixels * inputs, pixels * outputs, BACKWARD ? pixels * c : 0);
    const size_t each = size_t(inputs + c + outputs) * RUN;
    const Buffer memory(job.threads * each);
    for_each_item(job, job.threads, job.batch, [&](size_t window, int thread) {
      float *in = memory + thread * each, *out = in + (inputs + c) * RUN;
      transpose(job.input + window * RUN * inputs, inputs, in, RUN, RUN, inputs);
      if (BACKWARD) transpose(job.gradient + window * RUN * c, c, in + inputs * RUN, RUN, RUN, c);
      attend(in, out);
      transpose(out, RUN, job.output + window * RUN * outputs, outputs, outputs, RUN);
    });
  }

  void attend(float* q, float* out) const {
    const int size = c * RUN;
    const float *k = q + size, *v = k + size, *gradient = v + size;
    const float scale = 1 / std::sqrt(float(c));
    for (int i = 0; i < size; i++) q[i] *= scale * float(LOG2_E);
    alignas(64) float weights[RUN * RUN], slopes[RUN * RUN], turned[RUN * RUN];  // [key][query]
    Vec total[RUN_VECS] = {};
    weigh(q, k, c, weights, total);
    for (Vec& sum : total) sum = 1.0f / sum;
    for (int i = 0; i < RUN * RUN_VECS; i++)
      store(weights + i * LANES, load(weights + i * LANES) * total[i % RUN_VECS]);
    if (!BACKWARD) return multiply<RUN>({v, 1, RUN, weights, RUN, out, RUN}, c);

    multiply({v, RUN, c, gradient, RUN, slopes, RUN}, RUN);
    Vec mean[RUN_VECS] = {};
    for (int i = 0; i < RUN * RUN_VECS; i++)
      mean[i % RUN_VECS] += load(weights + i * LANES) * load(slopes + i * LANES);
    for (int i = 0; i < RUN * RUN_VECS; i++)
      store(slopes + i * LANES, load(weights + i * LANES) * (load(slopes + i * LANES) - mean[i % RUN_VECS]) * scale);
    multiply<RUN>({k, 1, RUN, slopes, RUN, out, RUN}, c);
    for (int i = 0; i < size; i++) q[i] /= scale * float(LOG2_E);
    transpose(slopes, RUN, turned, RUN, RUN, RUN);
    multiply<RUN>({q, 1, RUN, turned, RUN, out + size, RUN}, c);
    transpose(weights, RUN, turned, RUN, RUN, RUN);
    multiply<RUN>({gradient, 1, RUN, turned, RUN, out + 2 * size, RUN}, c);
  }
};
