// The Python module: turns keyword arguments into each kernel's struct, and picks the instruction set.
#include <pybind11/stl.h>

#include <array>
#include <string>
#include <vector>

#include "call.h"
#include "kernels.h"

namespace py = pybind11;
using namespace stereosr;

namespace {

using Build = std::pair<std::string, const Kernels*>;

std::vector<Build> detect_builds() {
  std::vector<Build> builds;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    builds.emplace_back("avx512", &avx512::kernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) builds.emplace_back("avx2", &avx2::kernels);
#endif
  builds.emplace_back("simd128", &simd128::kernels);
  return builds;
}

const std::vector<Build> builds = detect_builds();

const Kernels& build_named(const std::string& name) {
  for (const auto& [candidate, kernels] : builds) {
    if (candidate == name) return *kernels;
  }
  throw py::value_error("this processor cannot run " + name);
}

template <class Arguments, class Read>
void define(py::module_& module, const char* name, Kernel<Arguments> Kernels::* kernel, Read read) {
  module.def(name, [=](const py::kwargs& keywords) {
    const Call call{keywords};
    const Kernels& kernels = build_named(keywords["instruction_set"].cast<std::string>());
    const auto [batch, channels, height, width] = keywords["shape"].cast<std::array<Index, 4>>();
    const Job job{batch, channels, height, width, call["threads"]};
    const Arguments arguments = read(call);
    const py::gil_scoped_release unlocked;
    (kernels.*kernel)(job, arguments);
  });
}

Norm norm(Call c) { return {c["norm_weight"], c["norm_bias"], c["eps"]}; }
Source source(Call c) { return {c["x"], norm(c), c["gain"], c["pooled_gain"], c["pooled_height"], c["pooled_width"]}; }
Partials partials(Call c) { return {c["views"], c["parts"]}; }
Stencil stencil(Call c) { return {c["rows"], c["columns"], c["dilation"]}; }
Epipolar epipolar(Call c) { return {c["q_left"], c["q_right"], c["v_left"], c["v_right"], c["out"], c["log_sums"]}; }

WindowAttention window_attention(Call c) {
  const Offset window{c["window_height"], c["window_width"]}, roll{c["roll_y"], c["roll_x"]},
      mask{c["mask_y"], c["mask_x"]};
  return {c["x"], c["table"], c["heads"], c["table_stride"], window, roll, mask, c["scale"], c["out"], c["log_sums"]};
}

}  // namespace

PYBIND11_MODULE(_cpu, m) {
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Build& build : builds) names.push_back(build.first);
    return names;
  });

  define(m, "layer_norm", &Kernels::layer_norm, [](Call c) { return LayerNorm{c["x"], norm(c), c["out"]}; });
  define(m, "layer_norm_gradients", &Kernels::layer_norm_gradients,
         [](Call c) { return LayerNormGradients{c["x"], c["grad"], norm(c), partials(c), c["x_grad"], c["sums"]}; });
  define(m, "pointwise", &Kernels::pointwise, [](Call c) {
    return Pointwise{source(c),       c["weight"],  c["bias"],     c["scale"],
                     c["transposed"], c["outputs"], c["residual"], c["out"]};
  });
  define(m, "pointwise_weight_gradients", &Kernels::pointwise_weight_gradients, [](Call c) {
    return PointwiseWeightGradients{source(c), c["grad"], c["outputs"], partials(c), c["products"], c["sums"]};
  });
  define(m, "gain_gradients", &Kernels::gain_gradients,
         [](Call c) { return GainGradients{source(c), c["grad"], c["x_grad"], c["gain_grad"]}; });
  define(m, "depthwise", &Kernels::depthwise,
         [](Call c) { return Depthwise{c["x"], stencil(c), c["weight"], c["bias"], c["flipped"], c["out"]}; });
  define(m, "depthwise_weight_gradients", &Kernels::depthwise_weight_gradients,
         [](Call c) { return DepthwiseWeightGradients{c["x"], c["grad"], stencil(c), partials(c), c["sums"]}; });
  define(m, "norm_gate", &Kernels::norm_gate, [](Call c) {
    const int gate = c["gate"];
    return NormGate{source(c),  c["weight"], c["bias"], c["depthwise_weight"], c["depthwise_bias"], c["hidden"],
                    Gate{gate}, c["grad"],   c["out"]};
  });
  define(m, "box_mean", &Kernels::box_mean,
         [](Call c) { return BoxMean{c["x"], c["out_height"], c["out_width"], c["out"]}; });
  define(m, "epipolar", &Kernels::epipolar, epipolar);
  define(m, "epipolar_gradients", &Kernels::epipolar_gradients,
         [](Call c) { return EpipolarGradients{epipolar(c), c["grad"], c["query_grad"], c["value_grad"]}; });
  define(m, "transpose", &Kernels::transpose,
         [](Call c) { return Transpose{c["x"], c["to_channels_last"], c["out"]}; });
  define(m, "norm_mlp", &Kernels::norm_mlp, [](Call c) {
    return NormMlp{source(c),     c["weight"], c["bias"],     c["out_weight"],
                   c["out_bias"], c["hidden"], c["residual"], c["out"]};
  });
  define(m, "window_attention", &Kernels::window_attention, window_attention);
  define(m, "window_attention_gradients", &Kernels::window_attention_gradients, [](Call c) {
    return WindowAttentionGradients{window_attention(c), c["grad"],   partials(c),
                                    c["table_size"],     c["x_grad"], c["sums"]};
  });
}
