// Epipolar attention. Each tile of scores is computed once and serves both directions: left pixels are its rows, right
// pixels its columns. Each direction keeps its own running maximum, since the two can lie thousands apart.
#pragma once
#include "functions.h"
#include "operands.h"
#include "parallel.h"

namespace stereosr::INSTRUCTION_SET {

constexpr Index kScoreRows = 96, kScoreColumns = 384;

// One image row's share of a stacked map with `per_pixel` values in each pixel.
template <class Place>
struct RowPair {
  Place left, right;

  RowPair(Place map, const Job& job, Index row, Index per_pixel)
      : left(map + row * job.width * per_pixel), right(left + pixel_count(job) * per_pixel) {}
};

// The columns of one tile: an even share of the row, in whole panels.
INLINE Index tile_columns(Index width) {
  const Index even = ceil_div(width, ceil_div(width, kScoreColumns));
  return width <= kScoreColumns ? padded(width) : ceil_div(even, 4 * kLanes) * 4 * kLanes;
}

// A tile's row stride: an odd number of vectors, so that its columns spread over the cache's sets.
INLINE Index tile_stride(Index columns) { return columns | kLanes; }

INLINE float score_scale(const Job& job) { return 1 / __builtin_sqrtf(job.channels); }

// Finishes a tile of scores, in base 2. Scaling an operand instead would round it again where products are paired.
INLINE auto into_scores(const Job& job, float* scores, Index stride) {
  return [into = Into{scores, stride}, scale = kLog2E * score_scale(job)](Index row, Index column, Vec v)
             INLINED { into(row, column, v * scale); };
}

class EpipolarForward {
 public:
  EpipolarForward(const Job& job, const Epipolar& a, Arena& arena)
      : job_(job),
        a_(a),
        stride_(padded(job.channels)),
        columns_(tile_columns(job.width)),
        score_stride_(tile_stride(columns_)),
        keys_(arena.take(Panels::floats_up_to(columns_, job.channels))),
        right_values_(arena.take(columns_ * stride_)),
        left_queries_(arena.take(kScoreRows * stride_)),
        left_values_(arena.take(kScoreRows * stride_)),
        scores_(arena.take(kScoreRows * score_stride_)),
        column_weights_(arena.take(kScoreRows * score_stride_)),
        left_(arena, job.width, stride_),
        right_(arena, columns_, stride_) {}

  void run(Index row) {
    const Index channels = job_.channels, width = job_.width, start = row * width * channels;
    const RowPair out(a_.out, job_, row, channels);
    const RowPair log_sums(a_.log_sums, job_, row, 1);
    left_.reset(width);
    for (Index j = 0; j < width; j += columns_) {
      const Index columns = min(columns_, width - j), right_start = start + j * channels;
      const Panels keys{keys_, columns, channels};
      keys.pack_transposed(a_.q_right + right_start, channels);
      keys.pair();
      const Right right_values = as_paired_right(right_values_, a_.v_right + right_start, columns, channels);
      right_.reset(columns);
      for (Index i = 0; i < width; i += kScoreRows) {
        const Index rows = min(kScoreRows, width - i), left_start = start + i * channels;
        Lookahead ahead(tile_count(rows, columns) + tile_count(columns, channels));
        if (columns == width) expect_next_row(ahead, left_start, rows);
        multiply<kPaired>(as_paired_left(left_queries_, a_.q_left + left_start, rows, channels), rows, keys, channels,
                          FromZero{}, into_scores(job_, scores_, score_stride_), &ahead);
        weigh(i, rows, columns);
        pair_across(scores_, score_stride_, rows, columns);
        pair_down(column_weights_, score_stride_, rows, columns);
        left_.add(i, by_rows(scores_, score_stride_), rows, right_values, columns, nullptr);
        const Right left_values = as_paired_right(left_values_, a_.v_left + left_start, rows, channels);
        right_.add(0, by_columns(column_weights_, score_stride_), columns, left_values, rows, &ahead);
      }
      right_.finish(out.right + j * channels, log_sums.right + j, columns, channels);
    }
    left_.finish(out.left, log_sums.left, width, channels);
  }

 private:
  // The running softmax of one direction: for each query its highest score, total weight and weighted values.
  struct Softmax {
    Index stride;
    float *highest, *total, *decay, *sums;

    Softmax(Arena& arena, Index queries, Index stride)
        : stride(stride),
          highest(arena.take(queries)),
          total(arena.take(queries)),
          decay(arena.take(queries)),
          sums(arena.take(queries * stride)) {}

    void reset(Index queries) {
      fill(highest, padded(queries), -kInfinity);
      fill(total, padded(queries), 0);
      fill(sums, queries * stride, 0);
    }

    // Takes in a tile's maxima for a vector of queries, and notes how much their earlier weights shrink.
    INLINED Vec raise(Index query, Vec tile_highest) {
      const Vec before = load(highest + query), after = max(before, tile_highest);
      store(highest + query, after);
      store(decay + query, exp2(before - after));
      return after;
    }

    INLINED void count(Index query, Vec weight) {
      store(total + query, load(total + query) * load(decay + query) + weight);
    }

    void add(Index first, Left weights, Index queries, Right values, Index keys, Lookahead* ahead) {
      const From earlier{sums + first * stride, stride};
      const auto decayed = [earlier, factors = decay + first](Index query, Index c)
                               INLINED { return earlier(query, c) * factors[query]; };
      multiply<kPaired>(weights, queries, values, keys, decayed, Into{sums + first * stride, stride}, ahead);
    }

    void finish(Map out, float* log_sums, Index queries, Index channels) const {
      unpad_rows(out, channels, sums, queries, channels, [&](Index query) { return 1 / total[query]; });
      for_vectors(queries,
                  [&](Index q, auto lanes) { store(log_sums + q, load(highest + q) + log2(load(total + q)), lanes); });
    }
  };

  // Only short rows need this: long ones compute far longer than they read.
  void expect_next_row(Lookahead& ahead, Index start, Index pixels) const {
    const Index floats = pixels * job_.channels, below = start + job_.width * job_.channels;
    const Map inputs[] = {a_.q_left, a_.q_right, a_.v_left, a_.v_right};
    for (const Map input : inputs) ahead.add(input, below, floats);
    ahead.add(a_.out, start, floats);
    ahead.add(a_.out, start + pixel_count(job_) * job_.channels, floats);
  }

  // Turns the scores into the rows' weights in place, and writes the columns' weights beside them.
  [[gnu::noinline]] void weigh(Index first_row, Index rows, Index columns) {
    const Index stride = score_stride_, width = padded(columns);
    float *scores = scores_, *column_weights = column_weights_;
    // Padding takes no part in any maximum, and its weights vanish.
    for (Index row = 0; row < rows && width > columns; row++) {
      float* last = scores + row * stride + width - kLanes;
      store(last, keep(load(last), lanes_at(width - kLanes, columns), -kInfinity));
    }
    fill(scores + rows * stride, (padded(rows) - rows) * stride, -kInfinity);

    alignas(Vec) float column_highest[kScoreColumns], column_totals[kScoreColumns];
    fill(column_highest, width, -kInfinity);
    for (Index row = 0; row < rows; row += kLanes) {
      Square highest;
      UNROLL for (int r = 0; r < kLanes; r++) highest[r] = splat(-kInfinity);
      for (Index j = 0; j < width; j += kLanes) {
        Vec down[2] = {load(column_highest + j), splat(-kInfinity)};
        const float* at = scores + row * stride + j;
        UNROLL for (int r = 0; r < kLanes; r++) {
          const Vec score = load(at);
          advance(at, stride);
          highest[r] = max(highest[r], score);
          down[r % 2] = max(down[r % 2], score);
        }
        store(column_highest + j, max(down[0], down[1]));
      }
      left_.raise(first_row + row, max_each(highest));
    }
    for (Index j = 0; j < width; j += kLanes) store(column_highest + j, right_.raise(j, load(column_highest + j)));

    fill(column_totals, width, 0);
    for (Index row = 0; row < rows; row += kLanes) {
      Square totals = {};
      for (Index r = 0; r < min(kLanes, rows - row); r++) {
        const float row_highest = left_.highest[first_row + row + r];
        Vec total{};
        for (Index j = 0, at = (row + r) * stride; j < width; j += kLanes, at += kLanes) {
          const Vec score = load(scores + at);
          const Vec across = exp2(score - row_highest), down = exp2(score - load(column_highest + j));
          store(scores + at, across);
          store(column_weights + at, down);
          total += across;
          accumulate(column_totals + j, down);
        }
        totals[r] = total;
      }
      left_.count(first_row + row, sum_each(totals));
    }
    for (Index j = 0; j < width; j += kLanes) right_.count(j, load(column_totals + j));
  }

  const Job& job_;
  const Epipolar& a_;
  Index stride_, columns_, score_stride_;
  float *keys_, *right_values_, *left_queries_, *left_values_, *scores_, *column_weights_;
  Softmax left_, right_;
};

inline void epipolar(const Job& job, const Epipolar& a) {
  run_workers<EpipolarForward>(job, a, job.batch * job.height);
}

}  // namespace stereosr::INSTRUCTION_SET
