// Window attention. Scores are held transposed, keys down and queries across, so that a softmax needs no shuffles.
#pragma once
#include "functions.h"
#include "gemm.h"
#include "parallel.h"

namespace stereosr::INSTRUCTION_SET {

constexpr Index kMostTokens = 1024;  // MAX_TOKENS in ops/window/arguments.py
constexpr float kMasked = -100;      // MASKED there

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

  // Calls body(offset in a head's keys x queries, offset in the table) for each pair of tokens.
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
  void gather(float* rows, Map map, Index pixel_stride, Index head) const {
    const Index size = plan_.head_size, stride = plan_.stride, tokens = plan_.tokens;
    with_type(map + head * size, [=, this](const auto* first) {
      for_vectors(size, [=, this](Index c, auto lanes) INLINED {
        for (Index t = 0; t < tokens; t++)
          store(rows + t * stride + c, load(first + pixels[t] * pixel_stride + c, lanes));
      });
    });
  }

  void gather_head(Index head) const {
    const Index channels = plan_.job.channels;
    gather(queries, plan_.a.qkv, 3 * channels, head);
    gather(keys, plan_.a.qkv + channels, 3 * channels, head);
    gather(values, plan_.a.qkv + 2 * channels, 3 * channels, head);
  }

  // The reverse of `gather` for a block of tokens, whose first is in the first row, each scaled by factor(row).
  template <class Factor>
  void scatter(Map map, Index pixel_stride, Index head, const float* rows, Range block, Factor factor) const {
    const Index size = plan_.head_size, stride = plan_.stride, *places = pixels + block.begin;
    with_type(map + head * size, [=](auto* first) {
      for_vectors(size, [=](Index c, auto lanes) INLINED {
        for (Index t = 0; t < block.size(); t++)
          store(first + places[t] * pixel_stride + c, load(rows + t * stride + c) * factor(t), lanes);
      });
    });
  }

  // A block of gathered rows as the right operand of a product over the head's channels.
  Panels transposed(const float* rows, Range block) const {
    const Panels panels{panel_, block.size(), plan_.head_size};
    panels.pack_transposed(rows + block.begin * plan_.stride, plan_.stride);
    return panels;
  }

  Right as_right(const float* rows) const { return {rows, plan_.head_size, plan_.stride}; }

  // Fills `scores` for all keys and a block of queries, in base 2. If `Bf16x2`, the keys are already.
  template <bool Bf16x2>
  void score(Index head, Range block) const {
    const From bias{plan_.bias(head) + block.begin, padded(plan_.tokens)};
    const auto finish = [bias, into = Into{scores, plan_.block}, groups = groups_, first = block.begin,
                         scale = kLog2E * plan_.a.scale](Index key, Index query, Vec v) INLINED {
      v = v * scale + bias(key, query);
      into(key, query, load(groups + first + query) == groups[key] ? v : v + kMasked * kLog2E);
    };
    const Panels panels = transposed(queries, block);
    if (Bf16x2) panels.to_bf16x2();
    multiply<Bf16x2>(by_rows(keys, plan_.stride), plan_.tokens, panels, plan_.head_size, FromZero{}, finish);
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
      : plan_(plan),
        window_(plan, arena),
        results_(arena.take(plan.block * plan.stride)),
        shares_(arena.take(plan.block)),
        lse_(arena.take(plan.block)) {}

  void run(Index window) {
    const WindowAttention& a = plan_.a;
    window_.locate(window);
    for (Index head = 0; head < a.heads; head++) {
      window_.gather_head(head);
      to_bf16x2_across(window_.keys, plan_.stride, plan_.tokens, plan_.head_size);
      to_bf16x2_down(window_.values, plan_.stride, plan_.tokens, plan_.head_size);
      for (Index first = 0; first < plan_.tokens; first += plan_.block) {
        const Range block{first, min(first + plan_.block, plan_.tokens)};
        window_.score<kBf16x2>(head, block);
        for (Index query = 0; query < block.size(); query += kLanes)
          weigh(query, head * padded(plan_.tokens) + first + query);
        to_bf16x2_down(window_.scores, plan_.block, plan_.tokens, block.size());
        multiply<kBf16x2>(by_columns(window_.scores, plan_.block), block.size(), window_.as_right(window_.values),
                          plan_.tokens, FromZero{}, Into{results_, plan_.stride});
        window_.scatter(a.out, plan_.job.channels, head, results_, block,
                        [shares = shares_](Index query) INLINED { return shares[query]; });
        for (Index query = 0; query < block.size(); query++) {
          a.lse[window_.pixels[first + query] * a.heads + head] = lse_[query];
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
    const Index size = plan_.a.qkv.narrow ? sizeof(BFloat16) : sizeof(float), line = kLineFloats * sizeof(float);
    const Index bytes = 3 * plan_.job.channels * size, steps = plan_.a.heads * padded(plan_.tokens) / kLanes;
    const Index share = ceil_div(bytes, steps * line) * line, from = progress / kLanes * share;
    const char* next = static_cast<const char*>(address(plan_.a.qkv)) + plan_.a.window.x * bytes;
    for (Index at = 0, key = 0; at < end; at += step, key++) {
      for (Index b = from; b < min(from + share, bytes); b += line) prefetch(next + window_.pixels[key] * bytes + b);
      const Vec weight = exp2(load(scores + at) - highest);
      store(scores + at, weight);
      total += weight;
    }
    store(shares_ + query, 1 / total);
    store(lse_ + query, highest + log2(total));
  }

  const WindowPlan& plan_;
  Window window_;
  float *results_, *shares_, *lse_;
};

inline void window_attention(const Job& job, const WindowAttention& a) {
  const WindowPlan plan(job, a);
  run_workers<WindowForward>(job, plan, plan.windows);
}

}  // namespace stereosr::INSTRUCTION_SET
