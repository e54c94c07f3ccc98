// Epipolar attention. Each tile of scores is computed once and serves both directions: left pixels are its rows, right
// pixels its columns. Each query keeps its own running maximum, since those can lie thousands apart. Where a tile's lie
// close together they are all raised to the highest, and one exponential serves both directions too.
#pragma once
#include "functions.h"
#include "projection.h"

namespace stereosr::INSTRUCTION_SET {

constexpr Index kScoreRows = 96, kScoreColumns = 384;

// The columns of one tile: an even share of the row, in whole panels.
INLINE Index tile_columns(Index width) {
  const Index even = ceil_div(width, ceil_div(width, kScoreColumns));
  return width <= kScoreColumns ? padded(width) : ceil_div(even, 4 * kLanes) * 4 * kLanes;
}

// A tile's row stride: an odd number of vectors, so that its columns spread over the cache's sets.
INLINE Index tile_stride(Index columns) { return columns | kLanes; }

INLINE float score_scale(const Job& job) { return 1 / __builtin_sqrtf(job.channels); }

// Finishes a tile of scores, in base 2. Scaling an operand instead would round it again in bf16x2 matmuls.
INLINE auto into_scores(const Job& job, float* scores, Index stride) {
  return [into = Into{scores, stride}, scale = kLog2E * score_scale(job)](Index row, Index column, Vec v)
             INLINED { into(row, column, v * scale); };
}

class EpipolarForward {
 public:
  EpipolarForward(const Job& job, const ProjectedEpipolar& a, Arena& arena, const Projection* projection)
      : job_(job),
        a_(a.attention),
        residual_(a.residual),
        projected_(a.projected),
        projection_(projection),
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
    left_.reset(width);
    for (Index j = 0; j < width; j += columns_) {
      const Index columns = min(columns_, width - j), right_start = start + j * channels;
      const Panels keys{keys_, columns, channels};
      keys.pack_transposed(a_.q_right + right_start, channels);
      keys.to_bf16x2();
      const Right right_values = as_bf16x2_right(right_values_, a_.v_right + right_start, columns, channels);
      right_.reset(columns);
      for (Index i = 0; i < width; i += kScoreRows) {
        const Index rows = min(kScoreRows, width - i), left_start = start + i * channels;
        Lookahead ahead(tile_count(rows, columns) + tile_count(columns, channels));
        if (columns == width) expect_next_row(ahead, left_start, rows);
        multiply<kBf16x2>(as_bf16x2_left(left_queries_, a_.q_left + left_start, rows, channels), rows, keys, channels,
                          FromZero{}, into_scores(job_, scores_, score_stride_), &ahead);
        const float* column_weights = weigh(i, rows, columns);
        left_.add(i, by_rows(scores_, score_stride_), rows, right_values, columns, nullptr);
        const Right left_values = as_bf16x2_right(left_values_, a_.v_left + left_start, rows, channels);
        right_.add(0, by_columns(column_weights, score_stride_), columns, left_values, rows, &ahead);
      }
      finish(right_, pixel_count(job_) + row * width + j, columns, 1);
    }
    finish(left_, row * width, width, 0);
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
      multiply<kBf16x2>(weights, queries, values, keys, decayed, Into{sums + first * stride, stride}, ahead);
    }
  };

  // Writes the results of a run of queries, whose first is a pixel of the stacked maps.
  void finish(const Softmax& softmax, Index first, Index queries, int view) {
    const Index channels = job_.channels;
    for_vectors(queries, [&](Index q, auto lanes) {
      store(a_.lse + first + q, load(softmax.highest + q) + log2(load(softmax.total + q)), lanes);
    });
    const auto share = [&](Index query) { return 1 / softmax.total[query]; };
    if (a_.out) unpad_rows(a_.out + first * channels, channels, softmax.sums, queries, channels, share);
    if (!projection_) return;
    unpad_rows(softmax.sums, stride_, softmax.sums, queries, stride_, share);
    to_bf16x2_across(softmax.sums, stride_, queries, channels);
    for (Index done = 0; done < queries; done += kScoreRows) {
      const Range run{first + done, first + min(done + kScoreRows, queries)};
      projection_->write(by_rows(softmax.sums + done * stride_, stride_), run, view, projected_, residual_,
                         left_queries_);
    }
  }

  // Only short rows need this: long ones compute far longer than they read.
  void expect_next_row(Lookahead& ahead, Index start, Index pixels) const {
    const Index floats = pixels * job_.channels, below = start + job_.width * job_.channels;
    const Map inputs[] = {a_.q_left, a_.q_right, a_.v_left, a_.v_right}, results[] = {a_.out, residual_, projected_};
    for (const Map input : inputs) ahead.add(input, below, floats);
    for (const Map result : results) {
      ahead.add(result, start, floats);
      ahead.add(result, start + pixel_count(job_) * job_.channels, floats);
    }
  }

  // The highest score of each row and each column of a tile.
  struct Maxima {
    alignas(Vec) float rows[kScoreRows], columns[kScoreColumns];
  };

  // Turns the scores into the rows' weights in place, and returns the columns' weights. Both are in bf16x2.
  const float* weigh(Index first_row, Index rows, Index columns) {
    Maxima maxima;
    find_maxima(maxima, rows, columns);
    const bool shared = level(maxima, first_row, rows, columns);
    for (Index i = 0; i < rows; i += kLanes) store(maxima.rows + i, left_.raise(first_row + i, load(maxima.rows + i)));
    for (Index j = 0; j < columns; j += kLanes) store(maxima.columns + j, right_.raise(j, load(maxima.columns + j)));
    shared ? exponentiate<true>(maxima, first_row, rows, columns)
           : exponentiate<false>(maxima, first_row, rows, columns);
    const float* column_weights = shared ? scores_ : column_weights_;
    to_bf16x2_down(column_weights_, column_weights, score_stride_, rows, columns);
    to_bf16x2_across(scores_, score_stride_, rows, columns);
    return kBf16x2 ? column_weights_ : column_weights;
  }

  [[gnu::noinline]] void find_maxima(Maxima& maxima, Index rows, Index columns) {
    const Index stride = score_stride_, width = padded(columns);
    float* scores = scores_;
    // Padding takes no part in any maximum, and its weights vanish.
    for (Index row = 0; row < rows && width > columns; row++) {
      float* last = scores + row * stride + width - kLanes;
      store(last, keep(load(last), lanes_at(width - kLanes, columns), -kInfinity));
    }
    fill(scores + rows * stride, (padded(rows) - rows) * stride, -kInfinity);

    fill(maxima.columns, width, -kInfinity);
    for (Index row = 0; row < rows; row += kLanes) {
      Square highest;
      UNROLL for (int r = 0; r < kLanes; r++) highest[r] = splat(-kInfinity);
      for (Index j = 0; j < width; j += kLanes) {
        Vec down[2] = {load(maxima.columns + j), splat(-kInfinity)};
        const float* at = scores + row * stride + j;
        UNROLL for (int r = 0; r < kLanes; r++) {
          const Vec score = load(at);
          advance(at, stride);
          highest[r] = max(highest[r], score);
          down[r % 2] = max(down[r % 2], score);
        }
        store(maxima.columns + j, max(down[0], down[1]));
      }
      store(maxima.rows + row, max_each(highest));
    }
  }

  // Raises all maxima to the highest so far, if every query's largest weight then stays far above `exp2`'s floor.
  bool level(Maxima& maxima, Index first_row, Index rows, Index columns) const {
    constexpr float kWidestSpread = 44;
    Vec highest = splat(-kInfinity), lowest = splat(kInfinity);
    const auto include = [&](const float* tile, const float* earlier, Index count) INLINED {
      for_vectors(count, [&](Index i, auto lanes) INLINED {
        // In this order a NaN is passed over, and costs no other query its place.
        highest =
            max(keep(load(tile + i), lanes, -kInfinity), max(keep(load(earlier + i), lanes, -kInfinity), highest));
        lowest = min(keep(load(tile + i), lanes, kInfinity), lowest);
      });
    };
    include(maxima.rows, left_.highest + first_row, rows);
    include(maxima.columns, right_.highest, columns);
    float top = -kInfinity, bottom = kInfinity;
    UNROLL for (int i = 0; i < kLanes; i++) {
      top = highest[i] > top ? highest[i] : top;
      bottom = lowest[i] < bottom ? lowest[i] : bottom;
    }
    if (!(top - bottom <= kWidestSpread)) return false;
    fill(maxima.rows, padded(rows), top);
    fill(maxima.columns, padded(columns), top);
    return true;
  }

  template <bool Shared>
  [[gnu::noinline]] void exponentiate(const Maxima& maxima, Index first_row, Index rows, Index columns) {
    const Index stride = score_stride_, width = padded(columns);
    float *scores = scores_, *column_weights = column_weights_;
    alignas(Vec) float column_totals[kScoreColumns];
    fill(column_totals, width, 0);
    for (Index row = 0; row < rows; row += kLanes) {
      Square totals = {};
      for (Index r = 0; r < min(kLanes, rows - row); r++) {
        const float row_highest = maxima.rows[row + r];
        Vec total{};
        for (Index j = 0, at = (row + r) * stride; j < width; j += kLanes, at += kLanes) {
          const Vec score = load(scores + at), across = exp2(score - row_highest);
          const Vec down = Shared ? across : exp2(score - load(maxima.columns + j));
          store(scores + at, across);
          if (!Shared) store(column_weights + at, down);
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
  Map residual_, projected_;
  const Projection* projection_;
  Index stride_, columns_, score_stride_;
  float *keys_, *right_values_, *left_queries_, *left_values_, *scores_, *column_weights_;
  Softmax left_, right_;
};

inline void epipolar_attention(const Job& job, const ProjectedEpipolar& a) {
  const Index rows = job.batch * job.height;
  if (!a.weight.left) return run_workers<EpipolarForward>(job, a, rows, nullptr);
  const Projection projection(job, {a.weight, a.bias, a.scale, job.channels, job.channels});
  run_workers<EpipolarForward>(job, a, rows, &projection);
}

}  // namespace stereosr::INSTRUCTION_SET
