// LMLT's attention on one *cell*: 8 x 8 windows, each a run of 8 x 8 pixels.
#pragma once

#include "dense.h"

constexpr int LEVELS = 4, CELL = 64;

// The window in row y and column x of a map that is `side` windows wide.
template <class Float>
INLINE Float* window(Float* map, int side, int channels, int y, int x) {
  return map + size_t(y * side + x) * channels * RUN;
}
constexpr int quarter(int y, int x) { return y % 2 * 32 + x % 2 * 4; }

// Max-pools a window into the quarter of a coarser window that starts at `to`.
inline void pool_window(const float* from, float* to, int channels) {
  typedef float Four __attribute__((vector_size(16)));
  for (int c = 0; c < channels; c++)
    UNROLL for (int y = 0; y < 4; y++) {
      Four in[4];
      std::memcpy(in, from + c * RUN + y * 16, sizeof in);
      const Four a = in[0] > in[2] ? in[0] : in[2], b = in[1] > in[3] ? in[1] : in[3];
      const Four even{a[0], a[2], b[0], b[2]}, odd{a[1], a[3], b[1], b[3]};
      const Four out = even > odd ? even : odd;
      std::memcpy(to + c * RUN + y * 8, &out, sizeof out);
    }
}

constexpr int doubled(int i) { return i % 8 / 2; }

// out = in + the quarter of a coarser window that starts at `coarse`, at twice the size.
inline void add_upsampled(const float* in, const float* coarse, float* out, int channels) {
  for (int c = 0; c < channels * RUN; c += RUN)
    UNROLL for (int i = 0; i < RUN; i += LANES) {
      const Vec four = load(coarse + c + i / 16 * 8 + doubled(i));
      store(out + c + i, load(in + c + i) + shuffle<doubled>(four, four));
    }
}

// All bits are set where a tap of LePE falls inside the window.
struct TapMasks {
  alignas(64) uint32_t inside[9][RUN] = {};
  constexpr TapMasks() {
    for (int tap = 0; tap < 9; tap++)
      for (int i = 0; i < RUN; i++)
        if (unsigned(i / 8 + tap / 3 - 1) < 8 && unsigned(i % 8 + tap % 3 - 1) < 8) inside[tap][i] = ~0u;
  }
};
constexpr TapMasks TAPS;

// A softmax in powers of two, short of its division: scores[key][query], and each query's total.
INLINE void weigh(const float* q, const float* k, int channels, float* scores, Vec* total) {
  multiply({k, RUN, channels, q, RUN, scores, RUN}, RUN);
  Vec peak[RUN_VECS];
  UNROLL for (int i = 0; i < RUN_VECS; i++) peak[i] = load(scores + i * LANES);
  for (float* row = scores; row < scores + RUN * RUN; row += RUN)
    UNROLL for (int i = 0; i < RUN_VECS; i++) peak[i] = larger(peak[i], load(row + i * LANES));
  for (float* row = scores; row < scores + RUN * RUN; row += RUN)
    UNROLL for (int i = 0; i < RUN_VECS; i++) {
      const Vec weight = power_of_two(load(row + i * LANES) - peak[i]);
      store(row + i * LANES, weight);
      total[i] += weight;
    }
}

struct Level {
  Dense qkv;          // q is scaled so that softmax is in powers of two
  const float* lepe;  // [channel][9 taps and a bias]
  Dense proj, merge;  // `merge` is proj followed by this level's part of aggr

  Level(Weights& w, int c)
      : qkv(w, c, 3 * c), lepe(w.take(w.size(c) * 10)), proj(w, c, c), merge(w, c, LEVELS * c) {}

  // Attention plus LePE, before proj. `out` may be `in`.
  void attend(const float* in, float* out, float* scratch) const {
    const int c = qkv.inputs;
    const float *q = scratch, *k = q + c * RUN, *v = k + c * RUN;
    qkv(in, scratch);
    alignas(64) float scores[RUN * RUN];  // [key][query]
    Vec total[RUN_VECS] = {};
    weigh(q, k, c, scores, total);
    multiply<RUN>({v, 1, RUN, scores, RUN, out, RUN}, c);

    for (int i = 0; i < RUN; i += LANES) {
      const Vec share = 1.0f / total[i / LANES];
      Bits inside[9];
      UNROLL for (int tap = 0; tap < 9; tap++) std::memcpy(&inside[tap], &TAPS.inside[tap][i], sizeof(Bits));
      const float* taps = lepe;
      for (int at = i; at < c * RUN; at += RUN, taps += 10) {
        Vec sum = load(out + at) * share + taps[9];
        UNROLL for (int tap = 0; tap < 9; tap++)
          sum += Vec(Bits(load(v + at + (tap / 3 - 1) * 8 + tap % 3 - 1)) & inside[tap]) * taps[tap];
        store(out + at, sum);
      }
    }
  }
};

struct Lhsb {
  Norm norm;
  Level levels[LEVELS];

  Lhsb(Weights& w, int c) : norm(w, LEVELS * c), levels{{w, c}, {w, c}, {w, c}, {w, c}} {}

  // Level i's map is 8 >> i windows wide, and holds the chunks of level i and all coarser ones.
  struct Scratch {
    float *maps[LEVELS], *projected[LEVELS], *merged[LEVELS], *attended, *qkv;
    static size_t size(int dim) { return size_t(100) * dim * RUN; }
    Scratch(float* next, int dim) {
      const int chunk = dim / LEVELS * RUN;
      for (int i = 0; i < LEVELS; i++) {
        maps[i] = std::exchange(next, next + (64 >> 2 * i) * (LEVELS - i) * chunk);
        projected[i] = std::exchange(next, next + chunk);
        merged[i] = std::exchange(next, next + LEVELS * chunk);
      }
      attended = next;
      qkv = next + chunk;
    }
  };

  // cell += LHSB(norm(cell))
  void add_to(float* cell, float* memory) const {
    const Scratch scratch(memory, norm.channels);
    gather(cell, scratch, LEVELS - 1, 0, 0);
    spread(cell, scratch, LEVELS - 1, 0, 0);
  }

 private:
  float* input(const Scratch& s, int level, int y, int x) const {
    return window(s.maps[level], 8 >> level, norm.channels / LEVELS * (LEVELS - level), y, x);
  }

  // Fills a window of a level's map from the four beneath it.
  void gather(float* cell, const Scratch& s, int level, int y, int x) const {
    const int dim = norm.channels, c = dim / LEVELS;
    if (level == 0) return norm.apply(window(cell, 8, dim, y, x), input(s, 0, y, x));
    for (int fy = 2 * y; fy < 2 * y + 2; fy++)
      for (int fx = 2 * x; fx < 2 * x + 2; fx++) {
        gather(cell, s, level - 1, fy, fx);
        pool_window(input(s, level - 1, fy, fx) + c * RUN, input(s, level, y, x) + quarter(fy, fx),
                    c * (LEVELS - level));
      }
  }

  // Attends in a window and hands the result to the four beneath it. Depth first, so that each
  // level needs one window of scratch, and aggr runs before the upsampling.
  void spread(float* cell, const Scratch& s, int level, int y, int x) const {
    const int dim = norm.channels;
    const bool coarsest = level == LEVELS - 1;
    const float* own = input(s, level, y, x);
    if (!coarsest) add_upsampled(own, s.projected[level + 1] + quarter(y, x), s.attended, dim / LEVELS);
    levels[level].attend(coarsest ? own : s.attended, s.attended, s.qkv);
    levels[level].merge(s.attended, s.merged[level]);
    if (!coarsest) add_upsampled(s.merged[level], s.merged[level + 1] + quarter(y, x), s.merged[level], dim);
    if (level == 0) return add_gated(window(cell, 8, dim, y, x), s.merged[0], own, dim);
    levels[level].proj(s.attended, s.projected[level]);
    for (int i = 0; i < 4; i++) spread(cell, s, level - 1, 2 * y + i / 2, 2 * x + i % 2);
  }
};
