// Depthwise filtering of a tile: several pixels along a row, one vector of channels each. Every input is loaded once
// and meets all the taps that need it in registers.
#pragma once
#include "parallel.h"

namespace stereosr::INSTRUCTION_SET {

// Yields one pixel after another.
struct Cursor {
  const float* at;
  Index step;

  INLINED Vec next() {
    const Vec value = load(at);
    advance(at, step);
    return value;
  }
};

// The same where they are consecutive vectors.
struct Line {
  const float* at;

  INLINED Vec next() { return load((at += kLanes) - kLanes); }
};

// Calls meet(pixel, tap, input) for each pair of a tile and a run of taps, in the order that the inputs arrive.
template <int Tile, int Taps, class Input, class Meet>
INLINE void slide(Input input, Meet meet) {
  UNROLL for (int j = 0; j < Tile + Taps - 1; j++) {
    const Vec value = input.next();
    UNROLL for (int k = 0; k < Taps; k++) {
      if (j - k >= 0 && j - k < Tile) meet(j - k, k, value);
    }
  }
}

// sums[i] += taps[k] * input[i + k]
template <int Taps, int Tile, class Input>
INLINE void add_taps(Vec (&sums)[Tile], const float* taps, Input input) {
  Vec weights[Taps];
  UNROLL for (int k = 0; k < Taps; k++) weights[k] = load(taps + k * kLanes);
  slide<Tile, Taps>(input, [&](int i, int k, Vec value) INLINED { sums[i] += weights[k] * value; });
}

// A filter bank as, for each view and vector of channels, one vector for each tap and then the bias.
class Filters {
 public:
  // Packs `channels` filters of `taps` values, starting with filter number `first`. With no weight it stays empty.
  Filters(Parameter weight, Parameter bias, Index first, Index channels, Index taps, bool flipped = false)
      : per_vector_((taps + 1) * kLanes),
        per_view_(weight.left ? ceil_div(channels, kLanes) * per_vector_ : 0),
        views_(differs(weight) || differs(bias) ? 2 : 1),
        memory_(views_ * per_view_) {
    if (!weight.left) return;
    fill(memory_.data, views_ * per_view_, 0);
    for (int view = 0; view < views_; view++) {
      const float *weights = of_view(weight, view) + first * taps, *biases = of_view(bias, view);
      for (Index c = 0; c < channels; c++) {
        float* lane = at(view, c) + c % kLanes;
        for (Index tap = 0; tap < taps; tap++)
          lane[tap * kLanes] = weights[c * taps + (flipped ? taps - 1 - tap : tap)];
        if (biases) lane[taps * kLanes] = biases[first + c];
      }
    }
  }

  float* at(int view, Index channel) const {
    return memory_.data + (views_ == 2 ? view : 0) * per_view_ + channel / kLanes * per_vector_;
  }

 private:
  Index per_vector_, per_view_, views_;
  Buffer memory_;
};

}  // namespace stereosr::INSTRUCTION_SET
