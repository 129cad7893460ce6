#include "kernels/kernels.h"

#include <cstring>
#include <random>

#include "check.h"

using namespace ringreduce;
using Bytes = std::vector<std::byte>;

namespace {

// Any bits at all, with the awkward floats of each width made common.
Bytes random_elements(std::mt19937_64& random, DType dtype, size_t count) {
  const size_t width = info(dtype).bytes;
  Bytes bytes(count * width);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  constexpr uint8_t kTopBytes[] = {0x00, 0x80, 0x7F, 0xFF, 0x7C, 0x7B, 0x3F, 0x3C};
  for (size_t i = 0; i < count; ++i) {
    if (random() % 2) continue;
    if (random() % 2) std::memset(&bytes[i * width], 0, width);
    bytes[(i + 1) * width - 1] = std::byte{kTopBytes[random() % 8]};
  }
  return bytes;
}

// Three ranks' worth of steps, at an odd address.
Bytes reduce_three(const Kernels& kernels, const Bytes inputs[3], size_t count,
                   const Weights& weights) {
  const size_t bytes = inputs[0].size();
  Bytes partial(1 + count * kernels.partial_bytes), buffer(1 + bytes);
  const Kernel steps[] = {kernels.start, kernels.fold, kernels.finish};
  for (int step = 0; step < 3; ++step) {
    std::copy(inputs[step].begin(), inputs[step].end(), buffer.begin() + 1);
    steps[step](buffer.data() + 1, partial.data() + 1, buffer.data() + 1, count, weights);
  }
  CHECK(std::equal(buffer.begin() + 1, buffer.end(), partial.begin() + 1));
  return buffer;
}

void check_against_scalar(DType dtype, Op op, bool wide, const Bytes inputs[3], size_t count) {
  const auto sets = available_instruction_sets();
  for (const Weights& weights : {Weights{}, Weights{0.5, 0.25, 0.75, false}, Weights{1, 1, 4}}) {
    const Bytes expected = reduce_three(sets[0]->kernels(dtype, op, wide), inputs, count, weights);
    for (size_t i = 1; i < sets.size(); ++i) {
      CHECK(reduce_three(sets[i]->kernels(dtype, op, wide), inputs, count, weights) == expected);
    }
  }
}

}  // namespace

TEST(kernels_match_the_scalar_ones) {
  for (const InstructionSet* set : available_instruction_sets()) std::printf("  %s\n", set->name);
  std::mt19937_64 random(1);
  for (int index = 0; index < kDTypeCount; ++index) {
    const auto dtype = static_cast<DType>(index);
    for (const Op op : kOps) {
      if (!can_reduce(dtype, op) || op == Op::kAdasum) continue;
      for (const size_t count : {0, 1, 3, 8, 15, 16, 17, 63, 64, 65, 127, 129, 1000}) {
        Bytes inputs[3];
        for (Bytes& input : inputs) input = random_elements(random, dtype, count);
        check_against_scalar(dtype, op, false, inputs, count);
        if (is_half(dtype)) check_against_scalar(dtype, op, true, inputs, count);
      }
    }
  }
}

TEST(kernels_convert_every_half_float_alike) {
  constexpr size_t kCount = 1 << 16;
  std::mt19937_64 random(2);
  std::vector<uint16_t> all(kCount);
  for (size_t i = 0; i < kCount; ++i) all[i] = static_cast<uint16_t>(i);
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    Bytes inputs[3] = {Bytes(2 * kCount), Bytes(2 * kCount), Bytes(2 * kCount)};
    std::memcpy(inputs[0].data(), all.data(), 2 * kCount);
    check_against_scalar(dtype, Op::kAverage, true, inputs, kCount);
    inputs[1] = random_elements(random, dtype, kCount);
    check_against_scalar(dtype, Op::kSum, true, inputs, kCount);
  }
}

TEST(kernels_convert_like_the_scalar_ones) {
  constexpr size_t kCount = 100'003;
  std::mt19937_64 random(4);
  for (const DType half : {DType::kFloat16, DType::kBFloat16}) {
    for (const auto& [from, to] : {std::pair{half, DType::kFloat32}, {DType::kFloat32, half}}) {
      const Bytes input = random_elements(random, from, kCount);
      Bytes expected;
      for (const InstructionSet* set : available_instruction_sets()) {
        Bytes output(kCount * info(to).bytes);
        set->convert(from, input.data(), to, output.data(), kCount);
        if (expected.empty()) expected = output;
        CHECK(output == expected);
      }
    }
  }
}

TEST(kernels_hand_over_short_and_long_blocks) {
  std::mt19937_64 random(5);
  for (const InstructionSet* set : available_instruction_sets()) {
    for (const size_t bytes : {1, 2047, 2048, 70'001}) {
      Bytes from = random_elements(random, DType::kUInt8, bytes), to(bytes + 1);
      set->hand_over(from.data(), to.data(), bytes);
      from.emplace_back();
      CHECK(to == from);
    }
  }
}

TEST(kernels_stream_any_length_to_any_address) {
  std::mt19937_64 random(4);
  const Bytes from = random_elements(random, DType::kUInt8, 200);
  for (const InstructionSet* set : available_instruction_sets()) {
    for (size_t shift = 0; shift < 64; ++shift) {
      for (size_t bytes = 0; bytes < from.size(); ++bytes) {
        Bytes to(2 * from.size()), expected = to;
        std::copy_n(from.begin(), bytes, expected.begin() + shift);
        set->stream(from.data(), to.data() + shift, bytes);
        CHECK(to == expected);
      }
    }
  }
}

TEST(kernels_copy_and_exchange_any_length) {
  std::mt19937_64 random(3);
  for (const InstructionSet* set : available_instruction_sets()) {
    for (size_t bytes = 1; bytes < 600; ++bytes) {
      const Bytes from = random_elements(random, DType::kUInt8, bytes);
      Bytes to(bytes);
      set->copy(from.data(), to.data(), bytes);
      CHECK(to == from);
      const Bytes next = random_elements(random, DType::kUInt8, bytes);
      Bytes output(bytes);
      set->exchange(next.data(), to.data(), output.data(), bytes);
      CHECK(output == from && to == next);
    }
  }
}

TEST(kernels_of_adasum_give_the_scalar_ones_bits) {
  std::mt19937_64 random(6);
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    for (const size_t count : {0, 1, 15, 16, 17, 1000}) {
      Bytes a = random_elements(random, dtype, count), b = random_elements(random, dtype, count);
      // A small exponent keeps the sums finite, so that their bits can be compared.
      for (size_t top = info(dtype).bytes - 1; top < a.size(); top += info(dtype).bytes) {
        a[top] &= std::byte{0xBF}, b[top] &= std::byte{0xBF};
      }
      std::vector<std::pair<std::vector<double>, Bytes>> results;
      for (const InstructionSet* set : available_instruction_sets()) {
        auto& [sums, mixed] = results.emplace_back(std::vector<double>(3), Bytes(a.size()));
        set->adasum(dtype).dots(a.data(), b.data(), count, sums.data());
        set->adasum(dtype).mix(a.data(), 0.3, b.data(), 0.9, mixed.data(), count);
        CHECK(results.back() == results.front());
      }
    }
  }
}
