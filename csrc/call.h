// Reads the keyword arguments that native/addresses.py sends. That launcher has already checked the tensors.
#pragma once
#include <pybind11/pybind11.h>

#include <cstdint>

#include "views.h"

namespace stereosr {

// One keyword argument, which converts to the type of the field that it initialises.
class Argument {
 public:
  explicit Argument(pybind11::object value) : value_(std::move(value)) {}

  operator bool() const { return value_.cast<bool>(); }
  operator int() const { return value_.cast<int>(); }
  operator int64_t() const { return value_.cast<int64_t>(); }
  operator float() const { return value_.cast<float>(); }

  template <class T>
  operator T*() const {
    return value_.is_none() ? nullptr : reinterpret_cast<T*>(value_.cast<uintptr_t>());
  }

  template <class T>
  operator PerView<T>() const {
    const auto addresses = value_.cast<pybind11::list>();
    if (addresses.empty()) return {};
    return {Argument(addresses[0]), Argument(addresses[addresses.size() - 1])};
  }

 private:
  pybind11::object value_;
};

struct Call {
  const pybind11::kwargs& keywords;
  Argument operator[](const char* name) const { return Argument(keywords[name]); }
};

}  // namespace stereosr
