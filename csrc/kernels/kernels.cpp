#include "kernels/kernels.h"

#include <string_view>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace ringreduce {

extern const InstructionSet kScalar, kBaseline, kAvx2, kAvx512;

std::vector<const InstructionSet*> available_instruction_sets() {
  std::vector<const InstructionSet*> sets{&kScalar, &kBaseline};
#if defined(__x86_64__)
  // Every CPU with AVX2 has F16C too.
  if (__builtin_cpu_supports("avx2")) sets.push_back(&kAvx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(&kAvx512);
  }
#endif
  return sets;
}

const InstructionSet& best_instruction_set() {
  static const InstructionSet* const best = available_instruction_sets().back();
  return *best;
}

bool hands_over_quickly() { return best_instruction_set().name == std::string_view("avx512"); }

bool can_reduce(DType dtype, Op op) {
  if (op == Op::kAdasum) return kScalar.adasum(dtype).dots != nullptr;
  return kScalar.kernels(dtype, op, false).fold != nullptr;
}

namespace {

#if defined(__x86_64__)
constexpr uint64_t kNonStandardBits = 0xE040;  // flush to zero, rounding, subnormals are zero
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kNonStandardBits = 0x5C80000;  // alternative half, flush to zero, rounding
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr uint64_t kNonStandardBits = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
#endif

}  // namespace

StandardFloatMode::StandardFloatMode() : saved_(float_mode()) {
  if (saved_ & kNonStandardBits) set_float_mode(saved_ & ~kNonStandardBits);
}

StandardFloatMode::~StandardFloatMode() {
  if (saved_ & kNonStandardBits) set_float_mode(saved_);
}

}  // namespace ringreduce
