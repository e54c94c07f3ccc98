// Window attention. Scores are held transposed, keys down and queries across, so that a softmax needs no shuffles.
#pragma once
#include "functions.h"
#include "gemm.h"
#include "parallel.h"

namespace stereosr::INSTRUCTION_SET {

constexpr Index kMostTokens = 1024;

// The sizes of the work, and the bias table spread out as heads x keys x queries, in base 2.
class WindowPlan {
 public:
  WindowPlan(const Job& job, const WindowAttention& a)
      : job(job),
        a(a),
        tokens(a.window.y * a.window.x),
        windows(pixel_count(job) / tokens),
        head_size(job.channels / a.heads),
        stride(padded(head_size)),
        block(min(padded(tokens), kRegisters == 32 ? panel_width(tokens) : 48)),
        bias_(a.heads * tokens * padded(tokens)) {
    parallel_for(job, a.heads, 0, [&](Index head, Arena) {
      fill(bias(head), tokens * padded(tokens), 0);
      for_table_entries(head, [&](Index spread, Index entry) { bias(head)[spread] = kLog2E * a.table.left[entry]; });
    });
  }

  float* bias(Index head) const { return bias_.data + head * tokens * padded(tokens); }

  // Calls body(place in a head's keys x queries, place in the table) for each pair of tokens.
  template <class Body>
  INLINED void for_table_entries(Index head, Body body) const {
    const Offset size = a.window;
    for (Index key = 0; key < tokens; key++) {
      const Index corner = (size.y - 1 - key / size.x) * a.table_stride + size.x - 1 - key % size.x;
      for (Index y = 0; y < size.y; y++) {
        const Index spread = key * padded(tokens) + y * size.x, row = corner + y * a.table_stride;
        for (Index x = 0; x < size.x; x++) body(spread + x, (row + x) * a.heads + head);
      }
    }
  }

  const Job& job;
  const WindowAttention& a;
  const Index tokens, windows, head_size, stride;
  const Index block;  // queries whose scores are held at once

 private:
  Buffer bias_;
};

// One window of one head at a time, copied out of the map.
class Window {
 public:
  Window(const WindowPlan& plan, Arena& arena)
      : queries(arena.take(plan.tokens * plan.stride)),
        keys(arena.take(plan.tokens * plan.stride)),
        values(arena.take(plan.tokens * plan.stride)),
        scores(arena.take(plan.tokens * plan.block)),
        plan_(plan),
        panel_(arena.take(Panels::floats_up_to(plan.block, plan.head_size))),
        groups_(arena.take(padded(plan.tokens))) {}

  // Finds each token's pixel in the map before its roll, and its side of the mask's two borders.
  void locate(Index window) {
    const Job& job = plan_.job;
    const WindowAttention& a = plan_.a;
    const Index across = job.width / a.window.x, down = job.height / a.window.y;
    const Index image = window / across / down, top = window / across % down * a.window.y,
                left = window % across * a.window.x;
    fill(groups_, padded(plan_.tokens), 0);
    for (Index y = top, token = 0; y < top + a.window.y; y++) {
      const Index row = image * job.height + (y + a.roll.y) % job.height;
      for (Index x = left; x < left + a.window.x; x++, token++) {
        pixels[token] = row * job.width + x + a.roll.x - (x + a.roll.x >= job.width ? job.width : 0);
        groups_[token] = 2 * (y >= job.height - a.mask_shift.y) + (x >= job.width - a.mask_shift.x);
      }
    }
  }

  // Copies one head's channels of each token into padded rows.
  void gather(float* rows, const float* map, Index pixel_stride, Index head) const {
    const Index size = plan_.head_size, stride = plan_.stride, tokens = plan_.tokens;
    for_vectors(size, [=, this](Index c, auto lanes) INLINED {
      const float* channel = map + head * size + c;
      for (Index t = 0; t < tokens; t++) store(rows + t * stride + c, load(channel + pixels[t] * pixel_stride, lanes));
    });
  }

  void gather_head(Index head) const {
    const Index channels = plan_.job.channels;
    gather(queries, plan_.a.qkv, 3 * channels, head);
    gather(keys, plan_.a.qkv + channels, 3 * channels, head);
    gather(values, plan_.a.qkv + 2 * channels, 3 * channels, head);
  }

  // A finish for products with one row for each token from `first` on, which writes them to one head of a map.
  template <class Factor>
  auto scatter(float* map, Index pixel_stride, Index head, Index first, Factor factor) const {
    const Index size = plan_.head_size;
    return [=, channel = map + head * size, pixel = pixels + first](Index token, Index c, Vec v)
               INLINED { store(channel + pixel[token] * pixel_stride + c, v * factor(token), lanes_at(c, size)); };
  }

  // A block of gathered rows as the right operand of a product over the head's channels.
  Right transposed(const float* rows, Range block, float scale = 1) const {
    const Panels panels{panel_, block.size(), plan_.head_size};
    panels.pack_transposed(rows + block.begin * plan_.stride, plan_.stride, scale);
    return panels;
  }

  Right as_right(const float* rows) const { return {rows, plan_.head_size, plan_.stride}; }

  // Fills `scores` for all keys and a block of queries, in base 2.
  void score(Index head, Range block) const {
    const From bias{plan_.bias(head) + block.begin, padded(plan_.tokens)};
    const auto start = [bias, groups = groups_, first = block.begin](Index key, Index query) INLINED {
      return load(groups + first + query) == groups[key] ? bias(key, query) : bias(key, query) - 100 * kLog2E;
    };
    multiply(by_rows(keys, plan_.stride), plan_.tokens, transposed(queries, block, kLog2E * plan_.a.scale),
             plan_.head_size, start, Into{scores, plan_.block});
  }

  float *const queries, *const keys, *const values, *const scores;
  Index pixels[kMostTokens];

 private:
  const WindowPlan& plan_;
  float *panel_, *groups_;
};

class WindowForward {
 public:
  WindowForward(const Job&, const WindowPlan& plan, Arena& arena)
      : plan_(plan), window_(plan, arena), shares_(arena.take(plan.block)), log_sums_(arena.take(plan.block)) {}

  void run(Index window) {
    const WindowAttention& a = plan_.a;
    window_.locate(window);
    for (Index head = 0; head < a.heads; head++) {
      window_.gather_head(head);
      for (Index first = 0; first < plan_.tokens; first += plan_.block) {
        const Range block{first, min(first + plan_.block, plan_.tokens)};
        window_.score(head, block);
        for (Index query = 0; query < block.size(); query += kLanes)
          weigh(query, head * padded(plan_.tokens) + first + query);
        const auto share = [shares = shares_](Index query) INLINED { return shares[query]; };
        multiply(by_columns(window_.scores, plan_.block), block.size(), window_.as_right(window_.values), plan_.tokens,
                 FromZero{}, window_.scatter(a.out, plan_.job.channels, head, first, share));
        for (Index query = 0; query < block.size(); query++) {
          a.log_sums[window_.pixels[first + query] * a.heads + head] = log_sums_[query];
        }
      }
    }
  }

 private:
  // Turns a vector of queries' scores into weights that lack only their share.
  // Meanwhile it fetches a share of the window to the right, by `progress` through this one's heads and queries.
  void weigh(Index query, Index progress) const {
    float* scores = window_.scores + query;
    const Index step = plan_.block, end = plan_.tokens * step;
    Vec highest = splat(-kInfinity), other = load(scores + end - step), total{};
    for (Index at = 0; at + step < end; at += 2 * step) {
      highest = max(highest, load(scores + at));
      other = max(other, load(scores + at + step));
    }
    highest = max(highest, other);
    const Index channels = 3 * plan_.job.channels, steps = plan_.a.heads * padded(plan_.tokens) / kLanes;
    const Index share = ceil_div(channels, steps * kLineFloats) * kLineFloats, from = progress / kLanes * share;
    const float* next = plan_.a.qkv + plan_.a.window.x * channels;
    for (Index at = 0, key = 0; at < end; at += step, key++) {
      for (Index c = from; c < min(from + share, channels); c += kLineFloats)
        prefetch(next + window_.pixels[key] * channels + c);
      const Vec weight = exp2(load(scores + at) - highest);
      store(scores + at, weight);
      total += weight;
    }
    store(shares_ + query, 1 / total);
    store(log_sums_ + query, highest + log2(total));
  }

  const WindowPlan& plan_;
  Window window_;
  float *shares_, *log_sums_;
};

inline void window_attention(const Job& job, const WindowAttention& a) {
  const WindowPlan plan(job, a);
  run_workers<WindowForward>(job, plan, plan.windows);
}

}  // namespace stereosr::INSTRUCTION_SET
