// 3x3 convolutions: the first one directly, the others by Winograd's F(4x4, 3x3).
#pragma once

#include "dense.h"

// The first convolution, for a run that is WIDTH pixels wide and has its corner at (top, left).
template <int WIDTH, class Pixel>
void embed(const Dense& layer, Pixel pixel, int top, int left, float* out, bool add) {
  constexpr int HEIGHT = RUN / WIDTH;
  float frame[3][HEIGHT + 2][WIDTH + 2];
  alignas(64) float patches[3][3][3][HEIGHT][WIDTH];
  for (int c = 0; c < 3; c++)
    for (int y = 0; y < HEIGHT + 2; y++)
      for (int x = 0; x < WIDTH + 2; x++) frame[c][y][x] = pixel(c, top + y - 1, left + x - 1);
  for (int c = 0; c < 3; c++)
    for (int tap = 0; tap < 9; tap++)
      for (int y = 0; y < HEIGHT; y++)
        copy(patches[c][tap / 3][tap % 3][y], &frame[c][y + tap / 3][tap % 3], WIDTH);
  layer(reinterpret_cast<float*>(patches), out, add);
}

// Winograd works on a *band* of 8 rows of 64 pixels: 2 x 16 tiles of 4 x 4.
// It reads a *frame*, [row][channel][FRAME], with one pixel of border on each side.
// It writes one run per row in *tile order*: pixel x is at x % 4 * 16 + x / 4.
constexpr int BAND = 8, TILES = 32, FRAME = 80;
constexpr int tile_order(int x) { return x % 4 * 16 + x / 4; }

// The points are 0, +-A, +-B and infinity. These lose far fewer digits than the usual 1 and 2.
constexpr float A = 0.625f, B = 1.5f;

INLINE void to_points(const Vec* d, Vec* out) {
  const Vec even_a = d[4] - B * B * d[2], odd_a = d[3] - B * B * d[1];
  const Vec even_b = d[4] - A * A * d[2], odd_b = d[3] - A * A * d[1];
  out[0] = d[4] + A * A * B * B * d[0] - (A * A + B * B) * d[2];
  out[1] = even_a + A * odd_a;
  out[2] = even_a - A * odd_a;
  out[3] = even_b + B * odd_b;
  out[4] = even_b - B * odd_b;
  out[5] = d[5] + A * A * B * B * d[1] - (A * A + B * B) * d[3];
}

INLINE void from_points(const Vec* m, Vec* out) {
  const Vec sum_a = m[1] + m[2], gap_a = m[1] - m[2], sum_b = m[3] + m[4], gap_b = m[3] - m[4];
  out[0] = m[0] + sum_a + sum_b;
  out[1] = A * gap_a + B * gap_b;
  out[2] = A * A * sum_a + B * B * sum_b;
  out[3] = m[5] + A * A * A * gap_a + B * B * B * gap_b;
}

struct Winograd {
  int outputs, inputs;
  const float *bias, *panels;  // [panel][36][input][PANEL]

  Winograd(Weights& w, int from, int to)
      : outputs(w.size(to)), inputs(w.size(from)), bias(w.take(outputs)),
        panels(w.take(size_t(divide_up(outputs, PANEL)) * 36 * inputs * PANEL)) {}

  int point_step() const { return inputs * TILES + 16; }  // off a power of two, for the cache
  size_t scratch_size() const { return size_t(36) * point_step(); }

  template <bool GELU>
  void apply(const float* frame, float* out, float* scratch) const {
    transform_input(frame, scratch);
    alignas(64) float products[36][PANEL][TILES];
    for (int first = 0; first < outputs; first += PANEL) {
      const int rows = std::min(PANEL, outputs - first);
      for (int point = 0; point < 36; point++)
        multiply({panels + (size_t(first) * 36 + point * PANEL) * inputs, PANEL, inputs,
                  scratch + point * point_step(), TILES, products[point][0], TILES}, rows);
      for (int r = 0; r < rows; r++)
        for (int tile = 0; tile < TILES; tile += LANES)
          transform_output<GELU>(&products[0][r][tile], bias[first + r],
                                 out + (tile / 16 * 4 * outputs + first + r) * RUN + tile % 16);
    }
  }

  void transform_input(const float* frame, float* points) const {
    const int channels = inputs, step = point_step();
    for (int c = 0; c < channels; c++)
      for (int tile = 0; tile < 16; tile += LANES) {
        Vec across[6][BAND + 2];
        for (int y = 0; y < BAND + 2; y++) {
          Vec d[8], row[6];  // d[i] is column i of each tile
          UNROLL for (int half = 0; half < 8; half += 4) {
            const float* from = frame + (y * channels + c) * FRAME + 4 * tile + half;
            const Vec v0 = load(from), v1 = load(from + LANES);
            const Vec v2 = load(from + 2 * LANES), v3 = load(from + 3 * LANES);
            const Vec e0 = shuffle<evens>(v0, v1), e1 = shuffle<evens>(v2, v3);
            const Vec o0 = shuffle<odds>(v0, v1), o1 = shuffle<odds>(v2, v3);
            d[half] = shuffle<evens>(e0, e1), d[half + 1] = shuffle<evens>(o0, o1);
            d[half + 2] = shuffle<odds>(e0, e1), d[half + 3] = shuffle<odds>(o0, o1);
          }
          to_points(d, row);
          UNROLL for (int j = 0; j < 6; j++) across[j][y] = row[j];
        }
        for (int j = 0; j < 6; j++)
          UNROLL for (int lower = 0; lower < 2; lower++) {
            Vec column[6];
            to_points(across[j] + 4 * lower, column);
            UNROLL for (int i = 0; i < 6; i++)
              store(points + (i * 6 + j) * step + c * TILES + lower * 16 + tile, column[i]);
          }
      }
  }

 private:
  template <bool GELU>
  INLINE void transform_output(const float* products, float shift, float* out) const {
    const int row_step = outputs * RUN;
    Vec rows[4][6];
    UNROLL for (int j = 0; j < 6; j++) {
      Vec m[6], column[4];
      UNROLL for (int i = 0; i < 6; i++) m[i] = load(products + (i * 6 + j) * PANEL * TILES);
      from_points(m, column);
      UNROLL for (int y = 0; y < 4; y++) rows[y][j] = column[y];
    }
    UNROLL for (int y = 0; y < 4; y++) {
      Vec pixels[4];
      from_points(rows[y], pixels);
      UNROLL for (int x = 0; x < 4; x++)
        store(out + y * row_step + x * 16, GELU ? gelu(pixels[x] + shift) : pixels[x] + shift);
    }
  }
};

// As `write_band`, into integers. Floats of a whole photo at x4 would take gigabytes.
template <class Level>
void write_canvas_band(const Job& job, int image, int top, int left, const float* band) {
  const int s = job.scale, columns = std::min(RUN, job.width - left), channels = job.canvas_channels;
  const int plane = s * s * RUN, colours = channels < 3 ? 1 : 3, step = s * channels;
  alignas(64) float zeros[RUN] = {};  // each column's values times 0, which is NaN if one is not finite
  for (int y = 0; y < std::min(BAND, job.height - top); y++)
    for (int dy = 0; dy < s; dy++) {
      const size_t row = (size_t(image) * job.height + top + y) * s + dy;
      Level* const line = static_cast<Level*>(job.canvas) + (row * job.width + left) * step;
      for (int dx = 0; dx < s; dx++)
        for (int c = 0; c < colours; c++) {
          const float* from = band + (y * 3 + c) * plane + (dy * s + dx) * RUN;
          uint32_t levels[RUN];
          for (int x = 0; x < RUN; x += LANES) {
            Vec v = load(from + x);
            if (colours == 1) v = (v + load(from + plane + x) + load(from + 2 * plane + x)) / 3.0f;
            store(zeros + x, load(zeros + x) + v * 0.0f);
            const Bits rounded = nearest_level(v, Level(-1));
            std::memcpy(levels + x, &rounded, sizeof rounded);
          }
          Level* const to = line + dx * channels + c;
          for (unsigned x = 0; x < unsigned(columns); x++) to[x * step] = Level(levels[tile_order(x)]);
        }
    }
  for (int x = 0; x < columns; x++)
    if (zeros[tile_order(x)] != 0) job.is_finite = false;
}

// Pixel-shuffles the last convolution's band, whose corner is at (top, left), into the output.
inline void write_band(const Job& job, int image, int top, int left, const float* band) {
  if (job.canvas)
    return (job.canvas_depth == 1 ? write_canvas_band<uint8_t> : write_canvas_band<uint16_t>)(job, image, top, left, band);
  const int s = job.scale, columns = std::min(RUN, job.width - left);
  for (int y = 0; y < std::min(BAND, job.height - top); y++)
    for (int c = 0; c < 3; c++)
      for (int dy = 0; dy < s; dy++) {
        const size_t row = ((size_t(image) * 3 + c) * job.height + top + y) * s + dy;
        float* to = job.output + (row * job.width + left) * s;
        const float* from = band + ((y * 3 + c) * s + dy) * s * RUN;
        for (int dx = 0; dx < s; dx++)
          for (int x = 0; x < columns; x++) to[x * s + dx] = from[dx * RUN + tile_order(x)];
      }
}
