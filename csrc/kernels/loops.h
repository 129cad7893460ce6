// The kernels, written once over any number of lanes. See lanes.h for how this is included.
#pragma once

#include "kernels/lanes.h"

namespace ringreduce {
namespace {

struct Unweighted {
  explicit Unweighted(const Weights&) {}
};

struct Add : Unweighted {
  using Unweighted::Unweighted;
  template <class V>
  V operator()(V partial, V input) const {
    return partial + input;
  }
};

struct Multiply : Unweighted {
  using Unweighted::Unweighted;
  template <class V>
  V operator()(V partial, V input) const {
    if constexpr (std::is_integral_v<V>) {
      return static_cast<V>(uint64_t{partial} * input);  // Promotion to int could overflow.
    } else {
      return partial * input;
    }
  }
};

// A NaN on either side wins, as in NumPy.
template <bool kLargest>
struct Extreme : Unweighted {
  using Unweighted::Unweighted;
  template <class V>
  V operator()(V partial, V input) const {
    const V picked = (kLargest ? input > partial : input < partial) ? input : partial;
    return input != input ? input : picked;
  }
};

template <class T, bool kDivide>
struct Blend {
  explicit Blend(const Weights& weights)
      : of_partial(static_cast<T>(weights.partial)),
        of_input(static_cast<T>(weights.input)),
        last(static_cast<T>(kDivide ? weights.divisor : 1 / weights.divisor)) {}
  template <class V>
  V operator()(V partial, V input) const {
    const V sum = partial * of_partial + input * of_input;
    return kDivide ? sum / last : sum * last;
  }
  T of_partial, of_input, last;
};

// Which NaN an operation returns depends on the CPU and on the operand order that the compiler
// chose, so results carry the standard one.
template <class T, class V>
V with_standard_nan(V value) {
  if constexpr (std::is_floating_point_v<T>) {
    return value == value ? value : V{} + std::numeric_limits<T>::quiet_NaN();
  } else {
    return value;
  }
}

void copy(const std::byte* from, std::byte* to, size_t bytes) {
  constexpr size_t kStep = kLaneCount<uint8_t>;
  size_t done = 0;
  if constexpr (kStep > 1) {
#pragma GCC unroll 4
    for (; done + kStep <= bytes; done += kStep) {
      auto block = read<Lanes<uint8_t, kStep>>(from + done);
      asm("" : "+r"(to));  // This stops the compiler from turning the loop back into memcpy.
      write(to + done, block);
    }
  }
  if (done < bytes) std::memcpy(to + done, from + done, bytes - done);
}

void hand_over(const std::byte* from, std::byte* to, size_t bytes) {
#if defined(__x86_64__) && RINGREDUCE_VECTOR_BYTES == 64
  // On these CPUs a string move takes whole cache lines without first fetching them from the other
  // core. On some older ones it is slow.
  if (bytes >= 2048) {
    asm volatile("rep movsb" : "+S"(from), "+D"(to), "+c"(bytes) : : "memory");
    return;
  }
#endif
  copy(from, to, bytes);
}

void stream(const std::byte* from, std::byte* to, size_t bytes) {
  size_t done = 0;
#if defined(__x86_64__) && RINGREDUCE_VECTOR_BYTES > 0
  constexpr size_t kStep = RINGREDUCE_VECTOR_BYTES;
  const size_t unaligned = -reinterpret_cast<uintptr_t>(to) % kStep;
  done = unaligned < bytes ? unaligned : bytes;
  copy(from, to, done);
  for (; done + kStep <= bytes; done += kStep) {
#if RINGREDUCE_VECTOR_BYTES == 64
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + done), read<__m512i>(from + done));
#elif RINGREDUCE_VECTOR_BYTES == 32
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + done), read<__m256i>(from + done));
#else
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done), read<__m128i>(from + done));
#endif
  }
  _mm_sfence();  // Nothing else makes these stores visible before the result is reported.
#endif
  copy(from + done, to + done, bytes - done);
}

void exchange(const std::byte* input, std::byte* packet, std::byte* output, size_t bytes) {
  constexpr size_t kStep = kLaneCount<uint8_t>;
  using Block = Lanes<uint8_t, kStep>;
  size_t done = 0;
#pragma GCC unroll 2
  for (; done + kStep <= bytes; done += kStep) {
    const auto result = read<Block>(packet + done), next = read<Block>(input + done);
    write(packet + done, next);
    write(output + done, result);
  }
  std::memcpy(output + done, packet + done, bytes - done);
  std::memcpy(packet + done, input + done, bytes - done);
}

template <class From, class To>
void convert_all(const std::byte* from, std::byte* to, size_t count) {
  constexpr size_t kLanes = kLaneCount<float>;
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto value = From::template load<kLanes>(from + i * From::kBytes);
    To::template store<kLanes>(to + i * To::kBytes, with_standard_nan<float>(value));
  }
  for (; i < count; ++i) {
    const float value = From::template load<1>(from + i * From::kBytes);
    To::template store<1>(to + i * To::kBytes, with_standard_nan<float>(value));
  }
}

void convert_floats(DType from_type, const std::byte* from, DType to_type, std::byte* to,
                    size_t count) {
  if (from_type == DType::kFloat16) return convert_all<Float16, Plain<float>>(from, to, count);
  if (from_type == DType::kBFloat16) return convert_all<BFloat16, Plain<float>>(from, to, count);
  if (to_type == DType::kFloat16) return convert_all<Plain<float>, Float16>(from, to, count);
  convert_all<Plain<float>, BFloat16>(from, to, count);
}

// `kParts` scalars make one element: 2 for complex numbers.
template <class Element, class Partial, size_t kParts>
struct Loops {
  using Value = typename Element::Value;
  static constexpr size_t kLanes = kLaneCount<Value>;

  static void start(const std::byte* input, std::byte* partial, std::byte*, size_t count,
                    const Weights& weights) {
    count *= kParts;
    if constexpr (std::is_same_v<Element, Partial>) {
      hand_over(input, partial, count * Element::kBytes);
    } else {
      const auto weight = static_cast<Value>(weights.input);
      size_t i = 0;
      for (; i + kLanes <= count; i += kLanes) widen<kLanes>(input, partial, i, weight);
      for (; i < count; ++i) widen<1>(input, partial, i, weight);
    }
  }

  template <size_t N>
  static void widen(const std::byte* input, std::byte* partial, size_t i, Value weight) {
    const auto value = Element::template load<N>(input + i * Element::kBytes);
    Partial::template store<N>(partial + i * Partial::kBytes, value * weight);
  }

  template <class Combine, bool kFinish>
  static void fold(const std::byte* input, std::byte* partial, std::byte* output, size_t count,
                   const Weights& weights) {
    count *= kParts;
    const Combine combine(weights);
    size_t i = 0;
#pragma GCC unroll 2
    for (; i + kLanes <= count; i += kLanes) {
      fold_lanes<kLanes, kFinish>(input, partial, output, i, combine);
    }
    for (; i < count; ++i) fold_lanes<1, kFinish>(input, partial, output, i, combine);
  }

  template <size_t N, bool kFinish, class Combine>
  __attribute__((always_inline)) static void fold_lanes(const std::byte* input, std::byte* partial,
                                                        std::byte* output, size_t i,
                                                        const Combine& combine) {
    auto value = combine(Partial::template load<N>(partial + i * Partial::kBytes),
                         Element::template load<N>(input + i * Element::kBytes));
    if constexpr (kFinish) {
      value = with_standard_nan<Value>(value);
      // A wide partial result can narrow in place, since stores never get ahead of loads.
      Element::template store<N>(partial + i * Element::kBytes, value);
      Element::template store<N>(output + i * Element::kBytes, value);
    } else {
      Partial::template store<N>(partial + i * Partial::kBytes, value);
    }
  }

  template <bool kFinish>
  static void blend(const std::byte* input, std::byte* partial, std::byte* output, size_t count,
                    const Weights& weights) {
    if (weights.divisor_is_power_of_two) {
      fold<Blend<Value, false>, kFinish>(input, partial, output, count, weights);
    } else {
      fold<Blend<Value, true>, kFinish>(input, partial, output, count, weights);
    }
  }

  template <class Combine>
  static Kernels with() {
    return {start, fold<Combine, false>, fold<Combine, true>, Partial::kBytes * kParts};
  }

  static Kernels average() { return {start, blend<false>, blend<true>, Partial::kBytes * kParts}; }
};

template <class T>
Kernels integer_kernels(Op op) {
  using Ordered = Loops<Plain<T>, Plain<T>, 1>;
  // Unsigned arithmetic wraps around as NumPy's signed does; signed overflow is undefined.
  using Wrapping = Loops<Plain<std::make_unsigned_t<T>>, Plain<std::make_unsigned_t<T>>, 1>;
  if (op == Op::kSum) return Wrapping::template with<Add>();
  if (op == Op::kProduct) return Wrapping::template with<Multiply>();
  if (op == Op::kMin) return Ordered::template with<Extreme<false>>();
  if (op == Op::kMax) return Ordered::template with<Extreme<true>>();
  return {};
}

template <class Element, class Partial = Element, size_t kParts = 1>
Kernels float_kernels(Op op) {
  using L = Loops<Element, Partial, kParts>;
  if (op == Op::kAverage) return L::average();
  if (op == Op::kSum) return L::template with<Add>();
  if constexpr (kParts == 1) {
    if (op == Op::kProduct) return L::template with<Multiply>();
    if (op == Op::kMin) return L::template with<Extreme<false>>();
    if (op == Op::kMax) return L::template with<Extreme<true>>();
  }
  return {};
}

template <class T>
Kernels complex_kernels(Op op) {
  return float_kernels<Plain<T>, Plain<T>, 2>(op);
}

template <class Half>
Kernels half_kernels(Op op, bool wide) {
  return wide ? float_kernels<Half, Plain<float>>(op) : float_kernels<Half>(op);
}

Kernels kernels(DType dtype, Op op, bool wide) {
  switch (dtype) {
    case DType::kBool:
      return op == Op::kMin || op == Op::kMax ? integer_kernels<uint8_t>(op) : Kernels{};
    case DType::kInt8:
      return integer_kernels<int8_t>(op);
    case DType::kUInt8:
      return integer_kernels<uint8_t>(op);
    case DType::kInt16:
      return integer_kernels<int16_t>(op);
    case DType::kUInt16:
      return integer_kernels<uint16_t>(op);
    case DType::kInt32:
      return integer_kernels<int32_t>(op);
    case DType::kUInt32:
      return integer_kernels<uint32_t>(op);
    case DType::kInt64:
      return integer_kernels<int64_t>(op);
    case DType::kUInt64:
      return integer_kernels<uint64_t>(op);
    case DType::kFloat16:
      return half_kernels<Float16>(op, wide);
    case DType::kBFloat16:
      return half_kernels<BFloat16>(op, wide);
    case DType::kFloat32:
      return float_kernels<Plain<float>>(op);
    case DType::kFloat64:
      return float_kernels<Plain<double>>(op);
    case DType::kLongDouble:
      return float_kernels<Plain<long double>>(op);
    case DType::kComplex64:
      return complex_kernels<float>(op);
    case DType::kComplex128:
      return complex_kernels<double>(op);
    case DType::kComplexLongDouble:
      return complex_kernels<long double>(op);
  }
  return {};
}

}  // namespace
}  // namespace ringreduce
