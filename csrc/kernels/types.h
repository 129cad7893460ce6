// The element types and reduction operators that the native core knows.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ringreduce {

enum class DType : uint8_t {
  kBool,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kLongDouble,
  kComplex64,
  kComplex128,
  kComplexLongDouble,
};
constexpr int kDTypeCount = static_cast<int>(DType::kComplexLongDouble) + 1;

// Horovod's numbering.
enum class Op : uint8_t { kAverage = 0, kSum = 1, kAdasum = 2, kMin = 3, kMax = 4, kProduct = 5 };
constexpr Op kOps[] = {Op::kAverage, Op::kSum, Op::kAdasum, Op::kMin, Op::kMax, Op::kProduct};

struct DTypeInfo {
  const char* name;  // as NumPy spells it
  size_t bytes;
};

constexpr DTypeInfo kDTypes[kDTypeCount] = {
    {"bool", 1},
    {"int8", 1},
    {"uint8", 1},
    {"int16", 2},
    {"uint16", 2},
    {"int32", 4},
    {"uint32", 4},
    {"int64", 8},
    {"uint64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"longdouble", sizeof(long double)},
    {"complex64", 8},
    {"complex128", 16},
    {"clongdouble", 2 * sizeof(long double)},
};

constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<int>(dtype)]; }

constexpr bool is_half(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

}  // namespace ringreduce
