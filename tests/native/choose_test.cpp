// Which algorithm takes which transfer.
#include "collectives/choose.h"

#include "check.h"

using namespace ringreduce;

namespace {

constexpr size_t kKiB = 1 << 10, kMiB = 1 << 20;

constexpr Layout kOneHost{4, 1, true};
constexpr Layout kReadable{4, 1, true, false, kSmallestRead};
constexpr Layout kQuick{2, 1, true, false, kSmallestReadIfQuick};
constexpr Layout kCrowded{32, 1, true, true, kSmallestRead};
constexpr Layout kTwoHosts{4, 2};
constexpr Layout kUnequalHosts{4, 2, false, false, kNoReads, Layout::kOneTensor, false};
constexpr Layout kEightHosts{8, 8};
constexpr Layout kThousandRanks{1025, 128};

constexpr Layout with(Layout layout, Layout::Data data) {
  layout.data = data;
  return layout;
}

template <class Answer>
struct Row {
  Kind kind;
  size_t bytes;
  Layout layout;
  Answer answer;
};

}  // namespace

TEST(choose_picks_the_algorithm) {
  constexpr Row<Algorithm> kTable[] = {
      {Kind::kAllreduce, 64 * kKiB, kQuick, Algorithm::kFlatRing},
      {Kind::kAllreduce, kKiB, with(kOneHost, Layout::kManyTensors), Algorithm::kStaged},
      {Kind::kAllreduce, kMiB, kCrowded, Algorithm::kStaged},
      {Kind::kAllreduce, 16 * kMiB, kCrowded, Algorithm::kFlatRing},
      {Kind::kAllreduce, 512 * kKiB, kEightHosts, Algorithm::kTwoLevelSteps},
      {Kind::kAllreduce, kMiB, kEightHosts, Algorithm::kTwoLevelRing},
      {Kind::kBroadcast, kMiB, kTwoHosts, Algorithm::kTwoLevelSpread},
      {Kind::kBroadcast, kMiB, kEightHosts, Algorithm::kFlatRing},
      {Kind::kBroadcast, 64 * kMiB, kQuick, Algorithm::kFlatRing},
      {Kind::kAllgather, kMiB, kQuick, Algorithm::kFlatRing},
      {Kind::kAllgather, 16 * kMiB, kQuick, Algorithm::kPairwise},
      {Kind::kAllreduce, 64 * kMiB, kReadable, Algorithm::kFlatRing},
      {Kind::kAllreduce, kMiB, with(kOneHost, Layout::kSharedArrays), Algorithm::kDirect},
      {Kind::kAllreduce, 4, kTwoHosts, Algorithm::kTwoLevelRing},
      {Kind::kAllreduce, kMiB, with(kTwoHosts, Layout::kManyTensors), Algorithm::kTwoLevelRing},
      {Kind::kReducescatter, kMiB, kReadable, Algorithm::kFlatRing},
      {Kind::kReducescatter, kMiB, kTwoHosts, Algorithm::kTwoLevelScatter},
      {Kind::kReducescatter, kMiB, kUnequalHosts, Algorithm::kFlatRing},
      {Kind::kReducescatter, kMiB, kEightHosts, Algorithm::kFlatRing},
      {Kind::kBroadcast, 128 * kKiB - 1, kReadable, Algorithm::kFlatRing},
      {Kind::kBroadcast, 128 * kKiB, kReadable, Algorithm::kPairwise},
      {Kind::kBroadcast, kMiB, kOneHost, Algorithm::kFlatRing},
      {Kind::kBroadcast, kMiB, with(kReadable, Layout::kManyTensors), Algorithm::kFlatRing},
      {Kind::kAllgather, 128 * kKiB - 1, kReadable, Algorithm::kFlatRing},
      {Kind::kAllgather, 128 * kKiB, kCrowded, Algorithm::kPairwise},
      {Kind::kAllgather, kMiB, kTwoHosts, Algorithm::kTwoLevelSpread},
      {Kind::kAlltoall, 0, kOneHost, Algorithm::kPairwise},
      {Kind::kAlltoall, 0, kTwoHosts, Algorithm::kPairwise},
      {Kind::kBarrier, 0, with(kTwoHosts, Layout::kManyTensors), Algorithm::kFlatRing},
  };
  for (const auto& row : kTable) CHECK(choose(row.kind, row.bytes, row.layout) == row.answer);
}

TEST(choose_sends_small_data_with_the_announcement) {
  constexpr Row<bool> kTable[] = {
      {Kind::kAllreduce, 4 * kKiB, kQuick, true},
      {Kind::kAllreduce, 16 * kKiB, kQuick, false},
      {Kind::kAllreduce, 128 * kKiB, kCrowded, true},
      {Kind::kAllreduce, 128 * kKiB + 1, kCrowded, false},
      {Kind::kAllgather, 128 * kKiB, kQuick, true},
      {Kind::kBroadcast, 8 * kKiB, kTwoHosts, true},
      {Kind::kBroadcast, 8 * kKiB + 1, kTwoHosts, false},
      {Kind::kAllreduce, 64, kThousandRanks, true},
      {Kind::kAllreduce, 4 * kKiB, kThousandRanks, false},
      {Kind::kAllreduce, 4, Layout{1}, false},
      {Kind::kReducescatter, 4, kOneHost, true},
      {Kind::kAlltoall, 16 * kKiB, kOneHost, true},
      {Kind::kAlltoall, 4, kTwoHosts, false},
  };
  for (const auto& row : kTable) {
    CHECK(travels_as_payload(row.kind, row.bytes, row.layout) == row.answer);
  }
}
