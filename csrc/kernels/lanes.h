// Loads and stores N elements at a time. The including file defines RINGREDUCE_VECTOR_BYTES and
// gets a private copy built for its own instruction set.
#pragma once

#include "kernels/prelude.h"

namespace ringreduce {
namespace {

template <class T, size_t N>
struct LanesOf {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
};
template <class T>
struct LanesOf<T, 1> {
  using type = T;
};
template <class T, size_t N>
using Lanes = typename LanesOf<T, N>::type;

template <class T>
constexpr size_t kLaneCount =
    RINGREDUCE_VECTOR_BYTES == 0 || sizeof(T) > 8 ? 1 : RINGREDUCE_VECTOR_BYTES / sizeof(T);

template <class V>
V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
To same_bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&value);
}

template <class To, size_t N, class From>
Lanes<To, N> convert(From value) {
  // GCC would widen a vector in two halves, at three times the cost.
  [[maybe_unused]] constexpr bool kWidens =
      std::is_same_v<To, double> && std::is_same_v<From, Lanes<float, N>>;
#if RINGREDUCE_VECTOR_BYTES == 64
  if constexpr (kWidens && N == 8) return _mm512_maskz_cvtps_pd(0xFF, value);
#elif RINGREDUCE_VECTOR_BYTES == 32
  if constexpr (kWidens && N == 4) return _mm256_cvtps_pd(value);
#endif
  if constexpr (N == 1) {
    return static_cast<To>(value);
  } else {
    return __builtin_convertvector(value, Lanes<To, N>);
  }
}

// A format says how elements lie in memory and in which type, Value, they are computed.
template <class T>
struct Plain {
  using Value = T;
  static constexpr size_t kBytes = sizeof(T);

  template <size_t N>
  static Lanes<T, N> load(const std::byte* from) {
    return read<Lanes<T, N>>(from);
  }

  template <size_t N>
  static void store(std::byte* to, Lanes<T, N> value) {
    write(to, value);
    // x87's 80 bits are padded with whatever was on the stack, which differs between ranks.
    if constexpr (std::is_same_v<T, long double> && LDBL_MANT_DIG == 64) {
      std::memset(to + 10, 0, kBytes - 10);
    }
  }
};

struct BFloat16 {
  using Value = float;
  static constexpr size_t kBytes = 2;

  template <size_t N>
  static Lanes<float, N> load(const std::byte* from) {
    return same_bits<Lanes<float, N>>(convert<uint32_t, N>(read<Lanes<uint16_t, N>>(from)) << 16);
  }

  // Rounds to nearest even. A NaN survives, since none that we make has low bits set.
  template <size_t N>
  static void store(std::byte* to, Lanes<float, N> value) {
    const auto bits = same_bits<Lanes<uint32_t, N>>(value);
    write(to, convert<uint16_t, N>((bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16));
  }
};

struct Float16 {
  using Value = float;
  static constexpr size_t kBytes = 2;

  template <size_t N>
  static Lanes<float, N> load(const std::byte* from) {
#if RINGREDUCE_VECTOR_BYTES == 64
    if constexpr (N == 16) return _mm512_maskz_cvtph_ps(0xFFFF, read<__m256i>(from));
    if constexpr (N == 8) return _mm256_maskz_cvtph_ps(0xFF, read<__m128i>(from));
#elif RINGREDUCE_VECTOR_BYTES == 32
    if constexpr (N == 8) return _mm256_cvtph_ps(read<__m128i>(from));
    if constexpr (N == 4) return _mm_cvtph_ps(_mm_cvtsi64_si128(read<int64_t>(from)));
#elif defined(__aarch64__)
    if constexpr (N == 4) return vcvt_f32_f16(read<float16x4_t>(from));
#endif
    using Bits = Lanes<uint32_t, N>;
    using Floats = Lanes<float, N>;
    const Bits half = convert<uint32_t, N>(read<Lanes<uint16_t, N>>(from));
    const Bits magnitude = (half & 0x7FFFu) << 13;
    // Multiplying moves the exponent's bias from 15 to 127 and normalises subnormals.
    const Bits finite = same_bits<Bits>(same_bits<Floats>(magnitude) * 0x1p112f);
    const Bits widened = magnitude >= (0x7C00u << 13) ? magnitude | 0x7F800000u : finite;
    return same_bits<Floats>(widened | (half & 0x8000u) << 16);
  }

  // Rounds to nearest even.
  template <size_t N>
  static void store(std::byte* to, Lanes<float, N> value) {
#if RINGREDUCE_VECTOR_BYTES == 64
    if constexpr (N == 16) return write(to, _mm512_maskz_cvtps_ph(0xFFFF, value, 0));
#elif RINGREDUCE_VECTOR_BYTES == 32
    if constexpr (N == 8) return write(to, _mm256_cvtps_ph(value, 0));
#elif defined(__aarch64__)
    if constexpr (N == 4) return write(to, vcvt_f16_f32(value));
#endif
    using Bits = Lanes<uint32_t, N>;
    constexpr uint32_t kSmallestNormal = 0x38800000, kRoundsToInfinity = 0x477FF000;
    const Bits bits = same_bits<Bits>(value);
    const Bits magnitude = bits & 0x7FFFFFFFu;
    // Floats near 0.5 are 2^-24 apart, as float16's subnormals are, so the addition rounds for us.
    const Bits subnormal =
        same_bits<Bits>(same_bits<Lanes<float, N>>(magnitude) + 0.5f) - 0x3F000000u;
    const Bits normal = (magnitude - (112u << 23) + 0xFFFu + ((magnitude >> 13) & 1u)) >> 13;
    Bits half = magnitude < kSmallestNormal ? subnormal : normal;
    half = magnitude >= kRoundsToInfinity ? Bits{} + 0x7C00u : half;
    half = magnitude > 0x7F800000u ? Bits{} + 0x7E00u : half;
    write(to, convert<uint16_t, N>(half | ((bits >> 16) & 0x8000u)));
  }
};

}  // namespace
}  // namespace ringreduce
