// GPU operations on overlapping process sets, with ranks as threads.
#include <deque>
#include <random>

#include "check.h"
#include "engine/engine.h"
#include "links/shm_link.h"

using namespace ringreduce;
using namespace std::chrono_literals;

namespace {

constexpr int kRanks = 3, kOperations = 200;
const std::vector<std::vector<int>> kSets = {{0, 1, 2}, {0, 1}, {1, 2}, {0, 2}};

// A round's set and number of operations, or 0 for the set's last.
using Order = std::deque<std::pair<int, size_t>>;

void submit_and_leave(Engine& engine, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<OperationPtr> operations;
  for (int count = 0; count < kOperations; ++count) {
    Request request{Kind::kAllreduce};
    request.on_gpu = true;
    operations.push_back(std::make_shared<Operation>(request, std::nullopt));
    engine.submit(operations.back(), true);
    if (random() % 2) engine.poll();
    if (random() % 8 == 0) CHECK(engine.wait(*operations.back(), 120s));
  }
  operations.push_back(std::make_shared<Operation>(Request{Kind::kLeave}, std::nullopt));
  CHECK(engine.wait(*operations[kOperations - 1], 120s));
  engine.submit(operations.back(), false);
  CHECK(engine.wait(*operations.back(), 120s));
}

Order take_all(Sequencer& sequencer, int sets) {
  Order order;
  while (sets > 0) {
    const std::optional<GpuRound> round = sequencer.take(120s);
    CHECK(round.has_value());
    if (!round->operations.empty()) order.emplace_back(round->set_id, round->operations.size());
    if (round->is_last) order.emplace_back(round->set_id, 0), --sets;
    sequencer.end_turn();
  }
  return order;
}

// As NCCL would: a round ends only once it is next on all of its ranks.
bool run_one(std::vector<Order>& orders) {
  for (const Order& order : orders) {
    if (order.empty()) continue;
    const auto next = order.front();
    const auto is_next = [&](int rank) { return !orders[rank].empty() && orders[rank][0] == next; };
    if (!std::all_of(kSets[next.first].begin(), kSets[next.first].end(), is_next)) continue;
    for (const int rank : kSets[next.first]) orders[rank].pop_front();
    return true;
  }
  return false;
}

}  // namespace

TEST(sequencer_gives_ranks_one_order_of_gpu_rounds) {
  std::vector<std::shared_ptr<Sequencer>> sequencers;
  std::vector<Order> orders(kRanks);
  std::vector<std::thread> threads;
  for (int rank = 0; rank < kRanks; ++rank) {
    const auto sequencer = sequencers.emplace_back(std::make_shared<Sequencer>());
    threads.emplace_back([&orders, rank, sequencer] { orders[rank] = take_all(*sequencer, 3); });
  }
  for (int id = 0; id < static_cast<int>(kSets.size()); ++id) {
    const int size = static_cast<int>(kSets[id].size());
    const auto memory = map_shared_memory(-1, size);
    for (int place = 0; place < size; ++place) {
      threads.emplace_back([=] {
        EngineOptions options{true};
        options.sequencer = sequencers[kSets[id][place]];
        options.set_id = id;
        Engine engine(shared_memory_transport(memory, place, size, {}), options);
        submit_and_leave(engine, 10 * id + place);
      });
    }
  }
  for (std::thread& thread : threads) thread.join();

  while (run_one(orders)) continue;
  for (const Order& order : orders) CHECK(order.empty());
}

TEST(sequencer_gives_a_claimed_round_to_its_caller_and_one_turn_at_a_time) {
  Sequencer sequencer;
  const auto add_round = [&](std::vector<uint64_t> tokens) {
    GpuRound round{0, {}, false};
    for (const uint64_t token : tokens) {
      round.operations.push_back(
          std::make_shared<Operation>(Request{Kind::kAllreduce}, std::nullopt));
      round.operations.back()->gpu_token = token;
    }
    sequencer.close(sequencer.open(0), round);
  };
  const auto taken = [&] {
    const std::optional<GpuRound> round = sequencer.take(0s);
    return round ? round->operations[0]->gpu_token : 0;
  };
  for (const auto& tokens : {std::vector<uint64_t>{1}, {2}, {3, 4}, {5}, {6}, {7}})
    add_round(tokens);

  sequencer.claim(2);
  CHECK(!sequencer.is_turn_of(2) && taken() == 1);
  CHECK(!sequencer.try_begin_turn(2));  // The thread is still launching.
  sequencer.end_turn();
  CHECK(taken() == 0 && sequencer.try_begin_turn(2) && taken() == 0);
  sequencer.end_turn();

  sequencer.claim(3);
  CHECK(!sequencer.is_turn_of(3) && taken() == 3);  // It shares its round.
  sequencer.end_turn();

  sequencer.claim(5);
  CHECK(sequencer.is_turn_of(5));
  sequencer.wake();
  CHECK(!sequencer.try_begin_turn(5) && taken() == 5 && !Sequencer().halt());
  sequencer.end_turn();

  sequencer.claim(6);
  CHECK(sequencer.try_begin_turn(6) && sequencer.halt());
  sequencer.end_turn();
  sequencer.claim(7);
  CHECK(!sequencer.try_begin_turn(7));
}
