// ESCANet in the split layout. SEM needs means over the whole image, so a block makes two passes:
// a survey that pools and sums, and a sweep that applies SEM and CEM row by row, in place.
#pragma once

#include <numeric>

#include "conv.h"

// A depthwise 3x3 convolution. It reads *lines*: [channel][step], zero left and right of the data.
struct Depthwise {
  int channels;
  const float* taps;  // [channel][9 taps and a bias]

  Depthwise(Weights& w, int dim) : channels(w.size(dim)), taps(w.take(channels * 10)) {}

  void operator()(const float* const lines[3], size_t step, int left, float* out) const {
    for (int c = 0; c < channels; c++) {
      Vec sum[RUN_VECS];
      UNROLL for (int i = 0; i < RUN_VECS; i++) sum[i] = splat(taps[c * 10 + 9]);
      UNROLL for (int tap = 0; tap < 9; tap++) {
        const float* from = lines[tap / 3] + c * step + left + tap % 3 - 1;
        UNROLL for (int i = 0; i < RUN_VECS; i++) sum[i] += load(from + i * LANES) * taps[c * 10 + tap];
      }
      UNROLL for (int i = 0; i < RUN_VECS; i++) store(out + c * RUN + i * LANES, sum[i]);
    }
  }
};

class Escanet {
  struct Block {
    Norm sem_norm;
    Dense to_coarse, to_fine;
    Depthwise depthwise;
    Dense pointwise;
    const float* eca;
    Norm joined_norm;
    Dense last_pointwise;
    Norm cem_norm;
    Dense proj;
    Depthwise q_depthwise;
    Dense q_pointwise, from_q, from_p;  // path_q's two 1x1 as one, and proj_out's two halves
    Block(Weights& w, int dim, int half)
        : sem_norm(w, dim), to_coarse(w, dim, half), to_fine(w, dim, half), depthwise(w, half),
          pointwise(w, half, half), eca(w.take(3)), joined_norm(w, dim), last_pointwise(w, dim, dim),
          cem_norm(w, dim), proj(w, dim, dim), q_depthwise(w, half), q_pointwise(w, half, half),
          from_q(w, half, dim), from_p(w, half, dim) {}
  };

  const Job& job;
  Weights weights{job};
  const Dense head{weights, 27, ANY};
  const Winograd tail{weights, head.outputs, 3 * job.scale * job.scale};
  const int height = job.height, width = job.width, dim = head.outputs, half = dim / 2, run = dim * RUN;
  const int runs = divide_up(width, RUN), threads = std::min(job.threads, divide_up(height, 8));
  const int bands = threads * divide_up(height, threads * 64);
  const int coarse_height = std::max(height / 8, 1), coarse_width = std::max(width / 8, 1);
  const size_t row_size = size_t(runs) * run, step = runs * RUN + 16;
  const size_t coarse_step = divide_up(coarse_width, RUN) * RUN + 16;
  const std::vector<int> nearest_y = nearest(coarse_height, height), nearest_x = nearest(coarse_width, width);

  const Buffer features{height * row_size};       // [row][run]
  const Buffer borders{2 * bands * row_size};     // the rows around each band, before the sweep
  const Buffer sums{size_t(coarse_height) * dim};  // of the normed input, per coarse row
  const Buffer pooled{(coarse_height + 2) * half * coarse_step};  // lines, with zeros above and below
  const Buffer coarse{coarse_height * half * coarse_step};        // lines
  std::vector<float> gate = std::vector<float>(half), key = std::vector<float>(dim);
  const size_t scratch_size = std::max(3 * run + 3 * half * step + row_size / 2 + 16,
                                       (BAND + 2) * dim * FRAME + tail.scratch_size() + BAND * tail.outputs * RUN);
  const Buffer scratch{threads * scratch_size};
  int passes = 0;  // that are finished

 public:
  explicit Escanet(const Job& job) : job(job.of_images()) { require(dim % 2 == 0); }

  void compute() {
    std::vector<Block> blocks;
    for (int b = 0; b < job.blocks; b++) blocks.emplace_back(weights, dim, half);
    weights.expect_end();
    std::fill_n(pooled - 1, (coarse_height + 2) * half * coarse_step + 1, 0.0f);
    for (int image = 0; image < job.batch; image++) {
      each(height, [&](int y, float*) { shallow(image, y, false); });
      for (const Block& block : blocks) {
        each(coarse_height, [&](int i, float* own) { survey(block, i, own); });
        summarise(block);
        for (int band = 1; band < bands; band++)
          copy(borders + 2 * band * row_size, row(band_top(band) - 1), 2 * row_size);
        each(bands, [&](int band, float* own) { sweep(block, band, own); });
      }
      each(height, [&](int y, float*) { shallow(image, y, true); });
      each(divide_up(height, BAND), [&](int i, float* own) { write_output(image, i * BAND, own); });
    }
  }

 private:
  template <class Work>
  void each(int items, Work work) {
    const float all_passes = float(job.batch) * (2 * job.blocks + 3);
    for_each_item(job, threads, items, [&](int item, int thread) {
      if (thread == 0) job.done = (passes + float(item) / items) / all_passes;
      work(item, scratch + thread * scratch_size);
    });
    passes++;
  }
  float* row(int y) const { return features + y * row_size; }
  int band_top(int band) const { return int(int64_t(band) * height / bands); }
  int valid(int r) const { return std::min(RUN, width - r * RUN); }

  // PyTorch's rules: for nearest resizing, in float32 as there, and for adaptive pooling.
  static std::vector<int> nearest(int from, int to) {
    std::vector<int> source(divide_up(to, RUN) * RUN);
    const float ratio = float(from) / float(to);
    for (size_t i = 0; i < source.size(); i++) source[i] = std::min(int(float(i) * ratio), from - 1);
    return source;
  }
  static int pool_start(int i, int from, int to) { return int(int64_t(i) * from / to); }
  static int pool_end(int i, int from, int to) { return int((int64_t(i + 1) * from + to - 1) / to); }

  void shallow(int image, int y, bool add) const {
    const float* pixels = job.input + size_t(image) * 3 * height * width;
    const auto pixel = [&](int c, int py, int px) {
      const bool inside = unsigned(py) < unsigned(height) && unsigned(px) < unsigned(width);
      return inside ? pixels[(size_t(c) * height + py) * width + px] : 0.0f;
    };
    for (int r = 0; r < runs; r++) embed<RUN>(head, pixel, y, r * RUN, row(y) + r * run, add);
  }

  void survey(const Block& block, int i, float* own) const {
    float *normed = own, *total = own + run, *branch = own + 2 * run, *peaks = own + 3 * run;
    std::fill_n(total, run, 0.0f);
    const int top = pool_start(i, height, coarse_height), next = pool_start(i + 1, height, coarse_height);
    for (int y = top; y < pool_end(i, height, coarse_height); y++)
      for (int r = 0; r < runs; r++) {
        block.sem_norm.apply(row(y) + r * run, normed);
        block.to_coarse(normed, branch);
        for (int c = 0; c < half; c++)
          UNROLL for (int x = 0; x < RUN; x += LANES) {
            float* peak = peaks + c * step + r * RUN + x;
            const Vec value = load(branch + c * RUN + x);
            store(peak, y == top ? value : larger(load(peak), value));
          }
        if (y >= next) continue;  // pooling windows overlap, but a row counts once
        if (valid(r) < RUN)
          for (int c = 0; c < run; c += RUN) std::fill(normed + c + valid(r), normed + c + RUN, 0.0f);
        for (int at = 0; at < run; at += LANES) store(total + at, load(total + at) + load(normed + at));
      }
    for (int c = 0; c < dim; c++) sums[i * dim + c] = std::accumulate(total + c * RUN, total + (c + 1) * RUN, 0.0f);
    for (int j = 0; j < coarse_width; j++) {
      const int left = pool_start(j, width, coarse_width), right = pool_end(j, width, coarse_width);
      for (int c = 0; c < half; c++) {
        float peak = peaks[c * step + left];
        for (int x = left + 1; x < right; x++) peak = std::max(peak, peaks[c * step + x]);
        pooled[((i + 1) * half + c) * coarse_step + j] = peak;
      }
    }
  }

  // The coarse branch, the fine branch's gate, and ESAB's key.
  void summarise(const Block& block) {
    float *in = scratch, *out = in + run;
    std::vector<double> mean(dim), rows(coarse_height), columns(coarse_width);
    for (int y = 0; y < height; y++) rows[nearest_y[y]] += 1.0 / height;
    for (int x = 0; x < width; x++) columns[nearest_x[x]] += 1.0 / width;
    for (int i = 0; i < coarse_height; i++) {
      const float* above = pooled + i * half * coarse_step;
      const float* const lines[3] = {above, above + half * coarse_step, above + 2 * half * coarse_step};
      for (int left = 0; left < coarse_width; left += RUN) {
        block.depthwise(lines, coarse_step, left, in);
        block.pointwise(in, out);
        for (int c = 0; c < half; c++) copy(coarse + (i * half + c) * coarse_step + left, out + c * RUN, RUN);
        for (int j = left; j < std::min(left + RUN, coarse_width); j++)
          for (int c = 0; c < half; c++) mean[c] += rows[i] * columns[j] * out[c * RUN + j - left];
      }
    }
    for (int c = 0; c < dim; c++) {
      double sum = 0;
      for (int i = 0; i < coarse_height; i++) sum += sums[i * dim + c];
      std::fill_n(in + c * RUN, RUN, float(sum / height / width));
    }
    block.to_fine(in, out);  // linear, so it maps the mean to the mean
    for (int c = 0; c < half; c++) {
      double logit = 0;
      for (int k = std::max(c - 1, 0); k < std::min(c + 2, half); k++) logit += block.eca[k - c + 1] * out[k * RUN];
      gate[c] = float(1 / (1 + std::exp(-logit)));
      mean[half + c] = gate[c] * out[c * RUN];
    }
    const double centre = std::accumulate(mean.begin(), mean.end(), 0.0) / dim;
    double variance = 0;
    for (double value : mean) variance += (value - centre) * (value - centre) / dim;
    for (int c = 0; c < dim; c++) key[c] = float((mean[c] - centre) / std::sqrt(variance + 1e-12));
  }

  void sweep(const Block& block, int band, float* own) const {
    float *upsampled = own + 3 * run, *q = upsampled + row_size / 2 + 16;
    const auto q_line = [&](int y) { return q + (y + 3) % 3 * half * step; };
    const int top = band_top(band), bottom = band_top(band + 1);
    std::fill_n(q - 1, 3 * half * step + 1, 0.0f);
    for (int y = top - 1, shown = -1; y <= bottom && !job.stopped(); y++) {
      if (y == height) std::fill_n(q_line(y), half * step, 0.0f);
      if (y >= 0 && y < height) {
        if (nearest_y[y] != shown) upsample(shown = nearest_y[y], upsampled);
        float* x = y < top ? borders + 2 * band * row_size : y == bottom ? borders + (2 * band + 3) * row_size : row(y);
        for (int r = 0; r < runs; r++) {
          add_sem(block, x + r * run, upsampled + r * half * RUN, own);
          start_cem(block, x + r * run, q_line(y) + r * RUN, valid(r), own);
        }
      }
      const float* const lines[3] = {q_line(y + 1), q_line(y + 2), q_line(y)};  // y - 2, y - 1, y
      if (y > top)
        for (int r = 0; r < runs; r++) finish_cem(block, row(y - 1) + r * run, lines, r * RUN, own);
    }
  }

  void upsample(int i, float* to) const {
    for (int r = 0; r < runs; r++)
      for (int c = 0; c < half; c++, to += RUN) {
        const float* line = coarse + (i * half + c) * coarse_step;
        for (int x = 0; x < RUN; x++) to[x] = line[nearest_x[r * RUN + x]];
      }
  }

  void add_sem(const Block& block, float* x, const float* upsampled, float* own) const {
    float *joined = own, *mixed = own + run, *y = own + 2 * run;
    const int fine = half * RUN;
    block.sem_norm.apply(x, joined);
    block.to_coarse(joined, mixed);
    block.to_fine(joined, mixed + fine);
    copy(joined, upsampled, fine);
    for (int c = 0; c < half; c++) {
      const float share = gate[c];
      UNROLL for (int i = 0; i < RUN; i += LANES)
        store(joined + fine + c * RUN + i, load(mixed + fine + c * RUN + i) * share);
    }
    block.joined_norm.apply<true>(joined, joined, key.data());
    block.last_pointwise(joined, y);
    add_gated(x, y, mixed, dim);
  }

  // p needs no neighbours and is added at once. q waits in its line for the next row.
  void start_cem(const Block& block, float* x, float* line, int count, float* own) const {
    float *normed = own, *projected = own + run;
    block.cem_norm.apply(x, normed);
    block.proj(normed, projected);
    block.from_p(projected + half * RUN, x, true);
    for (int c = 0; c < half; c++) {
      UNROLL for (int i = 0; i < RUN; i += LANES) store(line + c * step + i, load(projected + c * RUN + i));
      if (count < RUN) line[c * step + count] = 0;
    }
  }

  void finish_cem(const Block& block, float* x, const float* const lines[3], int left, float* own) const {
    float* q = own + run;
    block.q_depthwise(lines, step, left, own);
    block.q_pointwise(own, q);
    for (int i = 0, size = half * RUN; i < size; i += LANES) store(q + i, gelu(load(q + i)));
    block.from_q(q, x, true);
  }

  void write_output(int image, int top, float* frame) const {
    float *points = frame + (BAND + 2) * dim * FRAME, *band = points + tail.scratch_size();
    for (int r = 0; r < runs; r++) {
      std::fill(frame, points, 0.0f);
      for (int y = std::max(top - 1, 0); y < std::min(top + BAND + 1, height); y++)
        for (int c = 0; c < dim; c++) {
          float* to = frame + ((y - top + 1) * dim + c) * FRAME + 1;
          const float* from = row(y) + r * run + c * RUN;
          copy(to, from, valid(r));
          if (r > 0) to[-1] = from[RUN - 1 - run];
          if (r + 1 < runs) to[RUN] = from[run];
        }
      tail.apply<false>(frame, band, points);
      write_band(job, image, top, r * RUN, band);
    }
  }
};
