#include "engine/exchange.h"

#include <thread>

#include "check.h"
#include "fake_mpi.h"
#include "network/mpi_link.h"

using namespace ringreduce;

namespace {

// One rank speaks up, and the others join when they hear of it.
void run_exchange(int size, size_t longest) {
  FakeNetwork network(size);
  const Hosts one_host{std::vector<int>(size)};
  std::vector<Transport> transports;
  std::vector<Exchange> exchanges;
  for (int rank = 0; rank < size; ++rank) {
    transports.push_back(mpi_transport(network.communicator(rank), rank, one_host, 64));
    exchanges.emplace_back(*transports.back().control);
  }
  const auto message_of = [&](int rank) {
    return std::string(rank * 7919 % longest, 'a') + std::to_string(rank);
  };
  std::vector<bool> started(size);
  for (int unfinished = size, passes = 0; unfinished > 0; ++passes) {
    // Without wake-ups, the news would take 146 passes to get round 1,024 ranks.
    CHECK(passes < (longest < 1000 ? 60 : 1000));
    for (int rank = size - 1; rank >= 0; --rank) {
      Exchange& exchange = exchanges[rank];
      if (!started[rank] && (rank == size / 2 || exchange.requested())) {
        exchange.start(message_of(rank));
        started[rank] = true;
      }
      if (exchange.done()) continue;
      exchange.advance();
      unfinished -= exchange.done();
    }
  }
  for (int rank = 0; rank < size; rank += 1 + size / 16) {
    for (int other = 0; other < size; ++other) {
      CHECK(exchanges[rank].message(other) == message_of(other));
    }
    CHECK(!exchanges[rank].requested());
  }
}

}  // namespace

TEST(exchange_reaches_every_rank) {
  for (const int size : {1, 2, 3, 8, 9, 17, 63, 64, 65}) run_exchange(size, 100);
  for (const int size : {2, 5, 10}) run_exchange(size, 700'000);
}

TEST(exchange_wakes_1024_ranks_in_few_hops) { run_exchange(1024, 40); }

TEST(exchange_costs_25_messages_a_rank_with_1024_threads_as_ranks) {
  constexpr int kSize = 1024;
  FakeNetwork network(kSize);
  const Hosts one_host{std::vector<int>(kSize)};
  std::vector<std::thread> threads;
  for (int rank = 0; rank < kSize; ++rank) {
    threads.emplace_back([&, rank] {
      const Transport transport = mpi_transport(network.communicator(rank), rank, one_host, 64);
      Exchange exchange(*transport.control);
      exchange.start(std::to_string(rank));
      while (!exchange.done()) {
        if (!exchange.advance()) std::this_thread::sleep_for(std::chrono::milliseconds(50));
      }
      for (int other = 0; other < kSize; ++other) {
        CHECK(exchange.message(other) == std::to_string(other));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(network.messages_sent() == 25 * kSize);
}
