// The backward pass of window attention. Each block's weights are rebuilt from the saved log-sums.
#pragma once
#include "norm.h"
#include "window.h"

namespace stereosr::INSTRUCTION_SET {

class WindowBackward {
 public:
  struct Arguments {
    const WindowPlan& plan;
    const WindowAttentionGradients& a;
  };

  WindowBackward(const Job&, const Arguments& arguments, Arena& arena)
      : plan_(arguments.plan),
        a_(arguments.a),
        window_(plan_, arena),
        grads_(arena.take(plan_.tokens * plan_.stride)),
        query_sums_(arena.take(plan_.block * plan_.stride)),
        key_sums_(arena.take(plan_.tokens * plan_.stride)),
        value_sums_(arena.take(plan_.tokens * plan_.stride)),
        score_grads_(arena.take(plan_.tokens * plan_.block)),
        bias_floats_(a_.table_sums ? plan_.tokens * padded(plan_.tokens) : 0),
        bias_sums_(arena.take(plan_.a.heads * bias_floats_)) {}

  void run(Index part) {
    const Index heads = plan_.a.heads;
    const Range windows = items_of_partial(a_.partials, plan_.windows, part);
    fill(bias_sums_, heads * bias_floats_, 0);
    for (Index window = windows.begin; window < windows.end; window++) {
      window_.locate(window);
      for (Index head = 0; head < heads; head++) differentiate_head(head);
    }
    if (!a_.table_sums) return;
    float* table = a_.table_sums + part * a_.table_size;
    fill(table, a_.table_size, 0);
    for (Index head = 0; head < heads; head++) {
      const float* sums = bias_sums_ + head * bias_floats_;
      plan_.for_table_entries(head, [=](Index spread, Index entry) { table[entry] += sums[spread]; });
    }
  }

 private:
  void differentiate_head(Index head) const {
    const Index tokens = plan_.tokens, stride = plan_.stride, channels = plan_.job.channels;
    window_.gather_head(head);
    window_.gather(grads_, a_.grad_out, channels, head);
    fill(key_sums_, tokens * stride, 0);
    fill(value_sums_, tokens * stride, 0);
    const auto write = [&](Index third, const float* rows, Range block, float factor) {
      window_.scatter(a_.qkv_grad + third * channels, 3 * channels, head, rows, block,
                      [=](Index) INLINED { return factor; });
    };
    for (Index first = 0; first < tokens; first += plan_.block) {
      const Range block{first, min(first + plan_.block, tokens)};
      differentiate_scores(head, block);
      const Right grads = window_.as_right(grads_ + first * stride),
                  queries = window_.as_right(window_.queries + first * stride);
      multiply_add(by_rows(window_.scores, plan_.block), tokens, grads, block.size(), value_sums_, stride);
      multiply_add(by_rows(score_grads_, plan_.block), tokens, queries, block.size(), key_sums_, stride);
      multiply(by_columns(score_grads_, plan_.block), block.size(), window_.as_right(window_.keys), tokens, FromZero{},
               Into{query_sums_, stride});
      write(0, query_sums_, block, plan_.a.scale);
    }
    write(1, key_sums_, {0, tokens}, plan_.a.scale);
    write(2, value_sums_, {0, tokens}, 1);
  }

  // Leaves the weights in the window's scores. A score's gradient is its weight times (gradient . value - delta),
  // where a query's delta is the weighted mean of those inner products. The saved output could give it too, but
  // rounded.
  void differentiate_scores(Index head, Range block) const {
    const Index tokens = plan_.tokens, step = plan_.block, end = tokens * step;
    float *weights = window_.scores, *score_grads = score_grads_;
    float* bias_sums = bias_floats_ ? bias_sums_ + head * bias_floats_ + block.begin : nullptr;
    window_.score<false>(head, block);
    multiply(by_rows(window_.values, plan_.stride), tokens, window_.transposed(grads_, block), plan_.head_size,
             FromZero{}, Into{score_grads, step});
    for (Index query = 0; query < block.size(); query += kLanes) {
      const Index first = block.begin + query, count = lanes_at(first, tokens).count;
      Vec lse = splat(kInfinity), delta{}, row_sum{};
      for (Index i = 0; i < count; i++) lse[i] = plan_.a.lse[window_.pixels[first + i] * plan_.a.heads + head];
      for (Index at = query; at < end; at += step) {
        const Vec weight = exp2(load(weights + at) - lse);
        store(weights + at, weight);
        delta += weight * load(score_grads + at);
        row_sum += weight;
      }
      delta /= max(row_sum, splat(0.5f));  // The sum is 1 but for the rounding of `lse`, or 0 in padding.
      for (Index at = query, sum_at = query; at < end; at += step, sum_at += padded(tokens)) {
        const Vec score_grad = load(weights + at) * (load(score_grads + at) - delta);
        store(score_grads + at, score_grad);
        if (bias_sums) accumulate(bias_sums + sum_at, score_grad);
      }
    }
  }

  const WindowPlan& plan_;
  const WindowAttentionGradients& a_;
  Window window_;
  float *grads_, *query_sums_, *key_sums_, *value_sums_, *score_grads_;
  Index bias_floats_;
  float* bias_sums_;
};

inline void window_attention_gradients(const Job& job, const WindowAttentionGradients& a) {
  const WindowPlan plan(job, a.forward);
  run_workers<WindowBackward>(job, WindowBackward::Arguments{plan, a}, a.partials.parts);
}

}  // namespace stereosr::INSTRUCTION_SET
