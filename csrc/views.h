#pragma once

namespace stereosr {

// A parameter for the first half of the batch and one for the second. They are the same when the views share it,
// and null when it is absent.
template <class T>
struct PerView {
  const T* left;
  const T* right;
};

}  // namespace stereosr
