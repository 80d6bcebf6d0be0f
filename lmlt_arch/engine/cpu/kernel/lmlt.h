// LMLT, cell by cell. A cell passes through *stages*, in place:
//   0            to_feat, then the first block's LHSB
//   1 .. n - 1   a block's CCM, then the next block's LHSB
//   n            the last CCM, plus the shallow features
//   n + 1        to_img
// Each stage needs only the one-pixel edges that its eight neighbours left at the stage before. So
// stages trail one another down the image, and only n + 3 rows of cells exist at any time.
#pragma once

#include <condition_variable>
#include <mutex>

#include "conv.h"
#include "lhsb.h"

class Lmlt {
  struct Block {
    Lhsb lhsb;
    Norm norm;
    Winograd expand;
    Dense reduce;
    Block(Weights& w, int dim, int hidden)
        : lhsb(w, dim / LEVELS), norm(w, dim), expand(w, dim, hidden), reduce(w, expand.outputs, dim) {}
  };
  struct Scratch {
    float *frame, *points, *band, *run;  // LHSB borrows the frame
  };
  struct Place {
    int row, column;  // in cells, with the images of a batch stacked
  };
  enum Side { TOP, BOTTOM, LEFT, RIGHT };

  const Job& job;
  Weights weights{job};
  const Dense to_feat{weights, 27, ANY};
  const Winograd to_img{weights, to_feat.outputs, 3 * job.scale * job.scale};
  std::vector<Block> blocks;
  const int dim = to_feat.outputs, run = dim * RUN;
  const int rows = divide_up(job.height, CELL), columns = divide_up(job.width, CELL);
  const int all_rows = job.batch * rows, live_rows = std::min(all_rows, job.blocks + 3);
  const Buffer cells{size_t(live_rows) * columns * (64 + 8) * run};  // windows, and 2 x 4 edges
  const std::vector<int> source_y = mirror(job.height), source_x = mirror(job.width);

  std::mutex mutex;  // guards the four below
  std::vector<int> stage_of = std::vector<int>(size_t(all_rows) * columns);
  std::vector<char> busy = std::vector<char>(stage_of.size());
  size_t steps = 0;
  int first_row = 0;  // rows above it are finished
  std::condition_variable progress;

 public:
  explicit Lmlt(const Job& job) : job(job.of_images()) {
    require(dim % LEVELS == 0);
    for (int b = 0; b < job.blocks; b++) blocks.emplace_back(weights, dim, b ? blocks[0].expand.outputs : ANY);
    weights.expect_end();
  }

  void compute() {
    const int threads = std::min(job.threads, live_rows * columns);
    const size_t frame = std::max(size_t(CELL + 2) * dim * FRAME, Lhsb::Scratch::size(dim));
    const size_t points = to_img.scratch_size();
    const size_t band = size_t(BAND) * std::max(blocks[0].expand.outputs, to_img.outputs) * RUN;
    const size_t each = frame + points + band + 2 * run;
    const Buffer memory(threads * each);
    on_threads(job, threads, [&](int thread) {
      float* own = memory + thread * each;
      work({own, own + frame, own + frame + points, own + frame + points + band});
    });
  }

 private:
  // Which pixel of the image each padded position shows, from position -1. It is -1 for a zero.
  static std::vector<int> mirror(int size) {
    std::vector<int> source(divide_up(size, CELL) * CELL + 2, -1);
    for (size_t i = 0; i + 2 < source.size(); i++)
      source[i + 1] = size - 1 - std::abs(int(i) % std::max(2 * size - 2, 1) - (size - 1));
    return source;
  }

  size_t index(Place p) const { return size_t(p.row) * columns + p.column; }
  float* cell(Place p) const { return cells + index({p.row % live_rows, p.column}) * (64 + 8) * run; }
  float* edge(Place p, int stage, Side side) const { return cell(p) + (64 + stage % 2 * 4 + side) * run; }
  bool has_neighbour(Place p, int down, int across) const {
    return unsigned(p.row % rows + down) < unsigned(rows) && unsigned(p.column + across) < unsigned(columns);
  }
  bool finished(Place p) const { return stage_of[index(p)] > job.blocks + 1; }

  bool ready(Place p) const {
    if (busy[index(p)] || finished(p)) return false;
    for (int i = 0; i < 9; i++)
      if (has_neighbour(p, i / 3 - 1, i % 3 - 1) &&
          stage_of[index({p.row + i / 3 - 1, p.column + i % 3 - 1})] < stage_of[index(p)])
        return false;
    return true;
  }

  bool find_ready(Place& p) const {
    // A row's memory is free once the row below it, which reads its edges, is finished too.
    const int end = std::min(all_rows, std::max(first_row - 1, 0) + live_rows);
    for (p.row = first_row; p.row < end; p.row++)
      for (p.column = 0; p.column < columns; p.column++)
        if (ready(p)) return true;
    return false;
  }

  void work(const Scratch& scratch) {
    std::unique_lock<std::mutex> lock(mutex);
    for (Place p{};;) {
      progress.wait(lock, [&] { return first_row == all_rows || find_ready(p); });
      if (first_row == all_rows) return;
      busy[index(p)] = true;
      const int stage = stage_of[index(p)];
      lock.unlock();
      advance(p, stage, scratch);
      const bool stopped = job.stopped();
      lock.lock();
      if (stopped) first_row = all_rows;  // which ends every thread's loop
      busy[index(p)] = false;
      stage_of[index(p)]++;
      job.done = float(++steps) / float(stage_of.size() * (job.blocks + 2));
      for (int column = 0; first_row < all_rows && finished({first_row, column});)
        if (++column == columns) column = 0, first_row++;
      progress.notify_all();
    }
  }

  void advance(Place p, int stage, const Scratch& s) const {
    if (stage > job.blocks) return write_output(p, stage, s);
    if (stage == 0) shallow(p, false);
    else add_ccm(p, stage, s);
    if (stage < job.blocks) blocks[stage].lhsb.add_to(cell(p), s.frame);
    else shallow(p, true);
    save_edges(p, stage);
  }

  void shallow(Place p, bool add) const {
    const float* image = job.input + size_t(p.row / rows) * 3 * job.height * job.width;
    const auto pixel = [&](int c, int y, int x) {
      y = source_y[y + 1], x = source_x[x + 1];
      return y < 0 || x < 0 ? 0.0f : image[(size_t(c) * job.height + y) * job.width + x];
    };
    for (int w = 0; w < 64; w++)
      embed<8>(to_feat, pixel, p.row % rows * CELL + w / 8 * 8, p.column * CELL + w % 8 * 8,
               cell(p) + w * run, add);
  }

  int offset(int y, int x) const { return (y / 8 * 8 + x / 8) * run + y % 8 * 8 + x % 8; }

  void save_edges(Place p, int stage) const {
    const float* x = cell(p);
    float *top = edge(p, stage, TOP), *bottom = top + run, *left = bottom + run, *right = left + run;
    for (int i = 0; i < CELL; i += 8)
      for (int c = 0; c < run; c += RUN) {
        copy(top + c + i, x + offset(0, i) + c, 8);
        copy(bottom + c + i, x + offset(CELL - 1, i) + c, 8);
        UNROLL for (int j = 0; j < 8; j++) {
          left[c + i + j] = x[offset(i, 0) + c + j * 8];
          right[c + i + j] = x[offset(i, CELL - 1) + c + j * 8];
        }
      }
    if (stage < job.blocks)
      for (float* side : {top, bottom, left, right}) blocks[stage].norm.apply(side, side);
  }

  // The cell inside its neighbours' edges, as this stage's convolution reads it.
  void fill_frame(Place p, int stage, const Scratch& s) const {
    const auto at = [&](int y, int c, int x) { return s.frame + ((y + 1) * dim + c) * FRAME + x + 1; };
    float* const zeros = s.run + run;
    std::fill_n(zeros, run, 0.0f);
    const auto beside = [&](int down, int across, Side side) -> const float* {
      return has_neighbour(p, down, across) ? edge({p.row + down, p.column + across}, stage - 1, side) : zeros;
    };
    for (int w = 0; w < 64; w++) {
      const float* from = cell(p) + w * run;
      if (stage <= job.blocks) blocks[stage - 1].norm.apply(from, s.run), from = s.run;
      for (int y = 0; y < 8; y++) {
        float* to = at(w / 8 * 8 + y, 0, w % 8 * 8);
        for (int c = 0, count = dim; c < count; c++) copy(to + c * FRAME, from + c * RUN + y * 8, 8);
      }
    }
    for (const int across : {-1, 1}) {
      const float* from = beside(0, across, across < 0 ? RIGHT : LEFT);
      for (int y = 0; y < CELL; y++)
        for (int c = 0; c < dim; c++) *at(y, c, across < 0 ? -1 : CELL) = from[c * RUN + y];
    }
    for (const int down : {-1, 1}) {
      const Side side = down < 0 ? BOTTOM : TOP;
      const float *left = beside(down, -1, side), *middle = beside(down, 0, side), *right = beside(down, 1, side);
      for (int c = 0; c < dim; c++) {
        float* row = at(down < 0 ? -1 : CELL, c, 0);
        row[-1] = left[c * RUN + RUN - 1], row[CELL] = right[c * RUN];
        copy(row, middle + c * RUN, RUN);
      }
    }
  }

  void add_ccm(Place p, int stage, const Scratch& s) const {
    const Block& block = blocks[stage - 1];
    fill_frame(p, stage, s);
    for (int top = 0; top < CELL; top += BAND) {
      block.expand.apply<true>(s.frame + top * dim * FRAME, s.band, s.points);
      for (int y = 0; y < BAND; y++) {
        block.reduce(s.band + y * block.expand.outputs * RUN, s.run);
        add_row(s.run, cell(p) + offset(top + y, 0));
      }
    }
  }

  // Adds a row in tile order to the same row of eight windows.
  void add_row(float* row, float* windows) const {
    const int size = run;
    for (float* r = row; r < row + size; r += RUN) {
      Vec in[RUN_VECS];
      std::memcpy(in, r, sizeof in);
      UNROLL for (int pass = 0; pass < 2; pass++) {
        Vec zipped[RUN_VECS];
        UNROLL for (int i = 0; i < RUN_VECS / 2; i++) {
          zipped[2 * i] = shuffle<zip_low>(in[i], in[i + RUN_VECS / 2]);
          zipped[2 * i + 1] = shuffle<zip_high>(in[i], in[i + RUN_VECS / 2]);
        }
        UNROLL for (int i = 0; i < RUN_VECS; i++) in[i] = zipped[i];
      }
      UNROLL for (int i = 0; i < RUN_VECS; i++) store(r + i * LANES, in[i]);
    }
    typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
    for (int w = 0; w < 8; w++)
      for (int c = 0; c < size; c += RUN)
        *reinterpret_cast<Eight*>(windows + w * size + c) += *reinterpret_cast<Eight*>(row + c + w * 8);
  }

  void write_output(Place p, int stage, const Scratch& s) const {
    fill_frame(p, stage, s);
    for (int y = 0, top = p.row % rows * CELL; y < CELL && top + y < job.height; y += BAND) {
      to_img.apply<false>(s.frame + y * dim * FRAME, s.band, s.points);
      write_band(job, p.row / rows, top + y, p.column * CELL, s.band);
    }
  }
};
