// Adasum's kernels, written once over any number of lanes, as those of loops.h are.
#pragma once

#include "kernels/loops.h"

namespace ringreduce {
namespace {

template <class Element>
struct AdasumLoops {
  using Value = typename Element::Value;
  static constexpr size_t kLanes = kLaneCount<double>;
  // Element i is added to partial sum i % kSums on every CPU, so that all get the same bits.
  static constexpr size_t kSums = 16;

  template <size_t N>
  static Lanes<double, N> load(const std::byte* from, size_t i) {
    return convert<double, N>(Element::template load<N>(from + i * Element::kBytes));
  }

  static void dots(const std::byte* a, const std::byte* b, size_t count, double* sums) {
    Lanes<double, kLanes> wide[3][kSums / kLanes] = {};
    size_t i = 0;
    for (; i + kSums <= count; i += kSums) {
      for (size_t part = 0; part < kSums / kLanes; ++part) {
        const auto x = load<kLanes>(a, i + part * kLanes), y = load<kLanes>(b, i + part * kLanes);
        wide[0][part] += x * y;
        wide[1][part] += x * x;
        wide[2][part] += y * y;
      }
    }
    double partial[3][kSums];
    std::memcpy(partial, wide, sizeof partial);
    for (; i < count; ++i) {
      const double x = load<1>(a, i), y = load<1>(b, i);
      partial[0][i % kSums] += x * y;
      partial[1][i % kSums] += x * x;
      partial[2][i % kSums] += y * y;
    }
    for (size_t which = 0; which < 3; ++which) {
      for (const double each : partial[which]) sums[which] += each;
    }
  }

  template <size_t N>
  static void mix_lanes(const std::byte* a, double of_a, const std::byte* b, double of_b,
                        std::byte* output, size_t i) {
    const auto mixed = convert<Value, N>(load<N>(a, i) * of_a + load<N>(b, i) * of_b);
    Element::template store<N>(output + i * Element::kBytes, with_standard_nan<Value>(mixed));
  }

  static void mix(const std::byte* a, double of_a, const std::byte* b, double of_b,
                  std::byte* output, size_t count) {
    size_t i = 0;
    for (; i + kLanes <= count; i += kLanes) mix_lanes<kLanes>(a, of_a, b, of_b, output, i);
    for (; i < count; ++i) mix_lanes<1>(a, of_a, b, of_b, output, i);
  }

  static AdasumKernels kernels() { return {dots, mix}; }
};

AdasumKernels adasum_kernels(DType dtype) {
  if (dtype == DType::kFloat16) return AdasumLoops<Float16>::kernels();
  if (dtype == DType::kBFloat16) return AdasumLoops<BFloat16>::kernels();
  if (dtype == DType::kFloat32) return AdasumLoops<Plain<float>>::kernels();
  if (dtype == DType::kFloat64) return AdasumLoops<Plain<double>>::kernels();
  return {};
}

}  // namespace
}  // namespace ringreduce
