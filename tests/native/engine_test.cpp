// Whole engines, with ranks as threads, over shared memory, over each network link, and over both.
#include "engine/engine.h"

#include <sys/mman.h>
#include <unistd.h>

#include <numeric>
#include <random>
#include <utility>

#include "check.h"
#include "fake_mpi.h"
#include "links/shm_link.h"
#include "loopback.h"
#include "network/mpi_link.h"
#include "operations/shared_arrays.h"
#include "ring/reduction.h"

using namespace ringreduce;
using namespace std::chrono_literals;

namespace {

struct Rank {
  int rank, size;
  Engine& engine;
  bool left_running = false;

  template <class T>
  OperationPtr submit(const Request& request, std::optional<std::string_view> name,
                      std::vector<T>& data, DType dtype, std::vector<size_t> splits = {}) {
    auto operation = std::make_shared<Operation>(request, name);
    const auto length = static_cast<intptr_t>(data.size());
    operation->splits = std::move(splits);
    operation->add_tensor(data.data(), data.data(), dtype, &length, 1);
    engine.submit(operation, left_running);
    return operation;
  }

  OperationPtr sum(std::vector<int64_t>& data, std::optional<std::string_view> name = {}) {
    return submit({Kind::kAllreduce, Op::kSum, 0, true}, name, data, DType::kInt64);
  }

  Status wait(const OperationPtr& operation) {
    CHECK(engine.wait(*operation, 120s));
    return operation->status();
  }

  Status run(Kind kind) {
    const auto operation = std::make_shared<Operation>(Request{kind}, std::nullopt);
    engine.submit(operation, left_running);
    return wait(operation);
  }

  std::vector<int64_t> input(size_t count) const { return input_of(rank, count); }

  static std::vector<int64_t> input_of(int rank, size_t count) {
    std::vector<int64_t> data(count);
    for (size_t i = 0; i < count; ++i) data[i] = (i + 1) << rank;
    return data;
  }

  bool is_sum(const std::vector<int64_t>& data) const {
    for (size_t i = 0; i < data.size(); ++i) {
      if (data[i] != static_cast<int64_t>(i + 1) * ((1 << size) - 1)) return false;
    }
    return true;
  }
};

enum LinkUnderTest { kShared, kSharedAndReadable, kMpi, kTwoLevels, kTcp, kTwoLevelsOverTcp };

// With two levels, all hosts but the second have shared memory.
void on_hosts(const std::vector<int>& labels, LinkUnderTest link,
              const std::function<void(Rank)>& body) {
  const Hosts hosts(labels);
  const int size = hosts.size();
  const std::vector<pid_t> pids(link == kSharedAndReadable ? size : 0, getpid());
  FakeNetwork network(size);
  const int tcp_ranks = link >= kTcp ? size : 0;
  const Mesh control = connect_all(tcp_ranks), data = connect_all(tcp_ranks),
             pairs = connect_all(tcp_ranks);
  std::vector<Mesh> within_hosts;
  std::vector<std::shared_ptr<std::byte>> memories;
  for (int host = 0; host < hosts.count(); ++host) {
    memories.push_back(map_shared_memory(-1, hosts.ranks_in(host, 1)));
    within_hosts.push_back(connect_all(tcp_ranks ? hosts.ranks_in(host, 1) : 0));
  }
  const auto transport_of = [&](int rank) {
    const int host = hosts.host_of(rank);
    std::optional<Transport> own_host;
    if (link != kMpi && link != kTcp && host != 1) {
      own_host = shared_memory_transport(memories[host], hosts.local_rank(rank),
                                         hosts.ranks_in(host, 1), pids);
    }
    if (link < kMpi) return std::move(*own_host);
    if (link >= kTcp) {
      return tcp_transport(control[rank], data[rank], pairs[rank],
                           within_hosts[host][hosts.local_rank(rank)], rank, hosts,
                           std::move(own_host));
    }
    return mpi_transport(network.communicator(rank), rank, hosts,
                         link == kMpi ? 256 << 10 : 60 << 10, std::move(own_host));
  };
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      Engine engine(transport_of(rank), {true});
      body({rank, size, engine});
      CHECK((Rank{rank, size, engine}.run(Kind::kLeave)) == Status::kDone);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

void on_ranks(std::initializer_list<int> sizes, const std::function<void(Rank)>& body) {
  for (const int size : sizes) {
    std::vector<int> labels(size);
    for (const auto link : {kShared, kSharedAndReadable, kMpi}) on_hosts(labels, link, body);
    if (size == 3) on_hosts(labels, kTcp, body);
    // Two hosts, whose ranks alternate.
    for (int rank = 0; rank < size; ++rank) labels[rank] = rank % 2;
    if (size > 2) on_hosts(labels, size == 4 || size == 9 ? kTwoLevelsOverTcp : kTwoLevels, body);
  }
}

// Around the payload limit and the packet sizes, and past the packets that a rank owns.
constexpr size_t kCounts[] = {0, 1, 3, 255, 1024, 1025, 16384, 16385, 65537, 400'003};

}  // namespace

TEST(engine_reduces) {
  on_ranks({1, 2, 3, 4, 5, 8, 9}, [](Rank self) {
    for (const size_t count : kCounts) {
      auto data = self.input(count);
      CHECK(self.wait(self.sum(data)) == Status::kDone && self.is_sum(data));
    }
  });
}

// All pairs at once, with the receives in the opposite order, and after the last rank has left.
TEST(engine_sends_and_receives_by_tag) {
  on_ranks({3, 5}, [](Rank self) {
    const int ranks = self.size - 1;
    if (self.rank == ranks) return;
    while (!self.engine.has_ended()) std::this_thread::sleep_for(1ms);
    std::deque<std::vector<int64_t>> buffers;
    std::vector<OperationPtr> operations;
    const auto start = [&](Kind kind, int peer, size_t count, std::vector<int64_t> data) {
      std::string tag;
      put_text(tag, std::to_string(count));
      Request request{kind, Op::kSum, peer};
      request.terms = tag;
      operations.push_back(
          self.submit(request, {}, buffers.emplace_back(std::move(data)), DType::kInt64));
    };
    const std::vector<size_t> counts{0, 3, 257, 2049, 40'000};
    for (int peer = 0; peer < ranks; ++peer) {
      for (size_t i = 0; i < counts.size() && peer != self.rank; ++i) {
        const size_t expected = counts[counts.size() - 1 - i];
        start(Kind::kSend, peer, counts[i], self.input(counts[i]));
        start(Kind::kReceive, i % 2 ? peer : self.size, expected, std::vector<int64_t>(expected));
      }
    }
    for (size_t i = 0; i < operations.size(); ++i) {
      CHECK(self.wait(operations[i]) == Status::kDone);
      const int sender = i % 2 ? operations[i]->peer : self.rank;
      CHECK(buffers[i] == Rank::input_of(sender, buffers[i].size()));
    }
  });
}

TEST(engine_reduces_many_waves_on_uneven_hosts) {
  for (const std::vector<int>& labels : {std::vector{7, 7, 7, 3}, {0, 1, 2, 2, 1, 0, 1}}) {
    on_hosts(labels, kTwoLevels, [](Rank self) {
      // More blocks than can be under way at once, and a short one.
      auto data = self.input((self.size == 4 ? 2 : 6) * (4 << 17) + 5);
      CHECK(self.wait(self.sum(data)) == Status::kDone && self.is_sum(data));
    });
  }
}

// Runs one algorithm on random floats of 16 and 32 bits, and returns every rank's results.
std::vector<std::vector<uint16_t>> bits_from(
    const std::vector<int>& labels, const std::vector<size_t>& counts,
    std::unique_ptr<Collective> (*make)(const Transport&)) {
  const Hosts hosts(labels);
  FakeNetwork network(hosts.size());
  const auto memory = map_shared_memory(-1, hosts.size());
  std::vector<std::vector<uint16_t>> results(hosts.size());
  std::vector<std::thread> threads;
  for (int rank = 0; rank < hosts.size(); ++rank) {
    threads.emplace_back([&, rank] {
      const Transport transport =
          hosts.count() == 1 ? shared_memory_transport(memory, rank, hosts.size(), {})
                             : mpi_transport(network.communicator(rank), rank, hosts, 4 << 10);
      std::mt19937 random(rank);
      std::vector<uint16_t>& data = results[rank];
      data.resize(2 * std::accumulate(counts.begin(), counts.end(), size_t{0}));
      for (uint16_t& each : data) each = random() & 0xBFFF;
      const auto mean = std::make_shared<Operation>(Request{Kind::kAllreduce, Op::kAverage}, "");
      for (size_t index = 0, first = 0; index < counts.size(); first += 2 * counts[index++]) {
        const DType dtype = index % 2 ? DType::kBFloat16 : DType::kFloat32;
        const intptr_t length = counts[index];
        mean->add_tensor(data.data() + first, data.data() + first, dtype, &length, 1);
      }
      const auto collective = make(transport);
      for (collective->start({mean}); !collective->done();) {
        if (!collective->advance()) std::this_thread::yield();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return results;
}

TEST(engine_gives_the_rings_bits_in_fewer_steps) {
  const std::vector<size_t> counts{1, 7, 0, 1001, 70'001, 40'003, 2};
  for (const int size : {2, 3, 11}) {
    const std::vector<int> host(size);
    CHECK(bits_from(host, counts, make_staged) == bits_from(host, counts, make_flat_ring));
  }
  for (const std::vector<int>& hosts : {std::vector{0, 1, 2}, {0, 0, 1, 1, 2, 2, 3, 3, 3}}) {
    CHECK(bits_from(hosts, counts, make_two_level_steps) ==
          bits_from(hosts, counts, make_two_level_ring));
  }
}

TEST(engine_matches_a_round_that_is_longer_than_a_note) {
  on_ranks({2, 3}, [](Rank self) {
    std::vector data(100, self.input(3));
    std::vector<OperationPtr> operations;
    for (size_t index = 0; index < data.size(); ++index) {
      operations.push_back(self.sum(data[index], std::string(4000, 'a') + std::to_string(index)));
      if (self.rank == 1 && index == 0) self.engine.poll();
    }
    for (size_t index = 0; index < data.size(); ++index) {
      CHECK(self.wait(operations[index]) == Status::kDone && self.is_sum(data[index]));
    }
  });
}

TEST(engine_reduces_shared_arrays_unless_a_rank_has_let_go) {
  constexpr size_t kCount = 100'003, kBytes = kCount * sizeof(int64_t);
  for (const int size : {2, 3, 9}) {
    const int fd = memfd_create("arrays", 0);
    CHECK(ftruncate(fd, size * stride_for(kBytes)) == 0);
    on_hosts(std::vector<int>(size), kShared, [&](Rank self) {
      SharedArrays arrays;
      const auto memory = arrays.map(fd, kBytes, self.rank, size);
      auto* data = reinterpret_cast<int64_t*>(memory.get());
      for (const bool letting_go : {false, true, false}) {
        const auto input = self.input(kCount);
        std::copy(input.begin(), input.end(), data);
        const auto sum = std::make_shared<Operation>(Request{Kind::kAllreduce}, "sum");
        const intptr_t length = kCount;
        sum->add_tensor(data, data, DType::kInt64, &length, 1);
        arrays.locate(*sum);
        const std::vector<int64_t> zeros(kCount);  // which only the ring would read
        if (!letting_go) sum->tensors[0].input = reinterpret_cast<const std::byte*>(zeros.data());
        // The first barrier announces the last rank's call, before the others have made theirs.
        const bool is_early = letting_go && self.rank == size - 1;
        if (is_early) self.engine.submit(sum, false);
        self.run(Kind::kBarrier);
        if (is_early) CHECK(self.engine.detach(*sum));
        self.run(Kind::kBarrier);
        if (!is_early) self.engine.submit(sum, false);
        CHECK(self.wait(sum) == Status::kDone);
        const std::vector result(data, data + kCount);
        CHECK(is_early ? result == input : self.is_sum(result));
      }
    });
    close(fd);
  }
}

TEST(engine_stops_writing_to_a_shared_array_whose_rank_has_given_up) {
  constexpr size_t kCount = 1 << 20, kInChunk = (256 << 10) / sizeof(int64_t);
  const auto memory = map_shared_memory(-1, 2);
  const Transport ours = shared_memory_transport(memory, 0, 2, {});
  const Transport theirs = shared_memory_transport(memory, 1, 2, {});
  std::vector<int64_t> arrays(2 * kCount, 1);
  const auto late = make_direct(ours), impatient = make_direct(theirs);
  const auto sum = std::make_shared<Operation>(Request{Kind::kAllreduce}, std::nullopt);
  const intptr_t length = kCount;
  sum->add_tensor(arrays.data(), arrays.data(), DType::kInt64, &length, 1);
  sum->tensors[0].stride = kCount * sizeof(int64_t);
  sum->location = "shared";
  impatient->start({});
  impatient->advance();
  theirs.data->forbid_reads();

  late->start({sum});
  try {
    while (late->advance()) continue;
    CHECK(false);
  } catch (const std::runtime_error&) {
    CHECK(std::count(arrays.begin() + kCount, arrays.end(), 2) == kInChunk);
  }
}

TEST(engine_broadcasts) {
  on_ranks({1, 2, 3, 5}, [](Rank self) {
    int root = 0;
    for (const size_t count : kCounts) {
      root = (root + 1) % self.size;
      auto data = self.input(count);
      self.wait(self.submit({Kind::kBroadcast, Op::kSum, root}, {}, data, DType::kInt64));
      CHECK(data == Rank::input_of(root, count));
    }
  });
}

TEST(engine_gathers_uneven_rows) {
  on_ranks({1, 2, 3, 5}, [](Rank self) {
    for (size_t turn = 0; turn < std::size(kCounts); ++turn) {
      const auto rows = [&](int rank) {
        return kCounts[(turn + rank * turn) % std::size(kCounts)];
      };
      auto data = self.input(rows(self.rank));
      const auto operation = self.submit({Kind::kAllgather}, {}, data, DType::kInt64);
      CHECK(self.wait(operation) == Status::kDone);
      const auto* result = reinterpret_cast<int64_t*>(operation->rows[0].result.get());
      for (int rank = 0; rank < self.size; ++rank) {
        const auto expected = Rank::input_of(rank, rows(rank));
        CHECK(std::equal(expected.begin(), expected.end(), result));
        result += expected.size();
      }
    }
  });
}

TEST(engine_scatters) {
  const auto scatter = [](Rank self, size_t count) {
    auto data = self.input(count);
    const auto operation = self.submit({Kind::kReducescatter}, {}, data, DType::kInt64);
    CHECK(self.wait(operation) == Status::kDone);
    const Range share = segment_of(count, self.rank, self.size);
    const auto* result = reinterpret_cast<int64_t*>(operation->rows[0].result.get());
    for (size_t i = 0; i < share.count; ++i) {
      CHECK(result[i] == static_cast<int64_t>(share.first + i + 1) * ((1 << self.size) - 1));
    }
  };
  on_ranks({1, 2, 3, 4, 5}, [&](Rank self) {
    for (const size_t count : kCounts) scatter(self, count);
  });
  for (const std::vector<int>& labels : {std::vector{0, 1, 2, 2, 1, 0}, {0, 0, 0, 1, 1, 1}}) {
    on_hosts(labels, kTwoLevels, [&](Rank self) {
      // The second has more waves than can be under way, and only two ranks share in its last.
      for (const size_t count : {4, 6 * (3 << 16) + 2}) scatter(self, count);
    });
  }
}

TEST(engine_sends_all_to_all) {
  on_ranks({1, 2, 3, 6}, [](Rank self) {
    for (size_t turn = 0; turn < std::size(kCounts); ++turn) {
      const auto rows = [&](int from, int to) {
        return kCounts[(turn + 3 * from + turn * to) % std::size(kCounts)] / 2;
      };
      std::vector<int64_t> data;
      std::vector<size_t> splits;
      for (int to = 0; to < self.size; ++to) {
        splits.push_back(rows(self.rank, to));
        const auto block = Rank::input_of(self.rank + 6 * to, rows(self.rank, to));
        data.insert(data.end(), block.begin(), block.end());
      }
      const auto operation = self.submit({Kind::kAlltoall}, {}, data, DType::kInt64, splits);
      CHECK(self.wait(operation) == Status::kDone);
      const auto* result = reinterpret_cast<int64_t*>(operation->rows[0].result.get());
      for (int from = 0; from < self.size; ++from) {
        const auto expected = Rank::input_of(from + 6 * self.rank, rows(from, self.rank));
        CHECK(std::equal(expected.begin(), expected.end(), result));
        result += expected.size();
      }
    }
  });
}

TEST(engine_serves_others_after_joining) {
  on_ranks({1, 2, 4}, [](Rank self) {
    for (const size_t count : {3, 70'000}) {
      for (int batch = 0; batch < self.rank; ++batch) {
        std::vector<int64_t> ones(count, 1);
        CHECK(self.wait(self.sum(ones)) == Status::kDone && ones.back() == self.size - 1 - batch);
      }
      const auto join = std::make_shared<Operation>(Request{Kind::kJoin}, std::nullopt);
      self.engine.submit(join, true);
      auto data = self.input(count);
      const auto held_back = self.sum(data);
      CHECK(self.wait(join) == Status::kDone && join->last_to_join == self.size - 1);
      CHECK(self.wait(held_back) == Status::kDone && self.is_sum(data));
    }
  });
}

TEST(engine_lets_go_of_detached_memory) {
  on_ranks({2}, [](Rank self) {
    auto data = self.input(5000);
    OperationPtr early;
    if (self.rank == 0) {
      early = self.sum(data, "x");
      CHECK(!self.engine.wait(*early, 1ms) && self.engine.detach(*early));
      data = std::vector<int64_t>();
    }
    self.run(Kind::kBarrier);
    CHECK(self.wait(early ? early : self.sum(data, "x")) == Status::kDone && self.is_sum(data));
  });
}

TEST(engine_matches_names_in_any_order_with_the_same_bits) {
  on_ranks({2, 3, 5}, [](Rank self) {
    std::mt19937 random(self.rank);
    std::vector<std::vector<float>> alone(40);
    for (size_t i = 0; i < alone.size(); ++i) {
      for (size_t n = 0; n < i * i * 7; ++n) alone[i].push_back((random() % 3 - 1.0f) * random());
    }
    auto together = alone;
    const Request average{Kind::kAllreduce, Op::kAverage};
    for (auto& data : alone) self.wait(self.submit(average, {}, data, DType::kFloat32));

    std::vector<size_t> order(alone.size());
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    std::vector<OperationPtr> operations;
    self.left_running = true;
    for (const size_t i : order) {
      operations.push_back(self.submit(average, std::to_string(i), together[i], DType::kFloat32));
      std::this_thread::sleep_for(random() % 200 * 1us);
    }
    for (const auto& operation : operations) CHECK(self.wait(operation) == Status::kDone);
    CHECK(together == alone);
  });
}

TEST(engine_serves_several_threads) {
  on_ranks({2, 3}, [](Rank self) {
    std::vector<std::thread> threads;
    for (const char* name : {"a", "b", "c"}) {
      threads.emplace_back([&, name] {
        for (size_t count = 1; count < 100'000; count *= 3) {
          auto data = self.input(count);
          CHECK(self.wait(self.sum(data, name)) == Status::kDone && self.is_sum(data));
        }
      });
    }
    for (std::thread& thread : threads) thread.join();
  });
}

TEST(engine_survives_mismatches_and_refusals) {
  on_ranks({2, 4}, [](Rank self) {
    auto data = self.input(self.rank == 1 ? 5 : 4);
    const auto before = data;
    CHECK(self.wait(self.sum(data)) == Status::kMismatch && data == before);

    // Rank 1 does not wait for its refusals, so it has the name in flight several times.
    data = self.input(4);
    for (int turn = 0; turn < 3; ++turn) {
      if (self.rank == 1) {
        Request refused{Kind::kAllreduce};
        refused.refusal = Refusal::kArguments;
        self.engine.submit(std::make_shared<Operation>(refused, "x"), true);
      } else {
        CHECK(self.wait(self.sum(data, "x")) == Status::kMismatch);
      }
    }
    CHECK(self.wait(self.sum(data, "x")) == Status::kDone && self.is_sum(data));
  });
}

TEST(engine_reports_who_left) {
  on_ranks({2, 3, 9}, [](Rank self) {
    if (self.rank == 1) return;
    for (int turn = 0; turn < 2; ++turn) {
      auto data = self.input(3);
      const auto operation = self.sum(data);
      CHECK(self.wait(operation) == Status::kRankLost && operation->lost_ranks == std::vector{1});
    }
  });
}

TEST(engine_gives_all_ranks_the_same_rounds_of_posts) {
  constexpr int kEach = 40;
  std::vector<std::vector<Post>> heard[9];
  on_ranks({1, 2, 3, 9}, [&](Rank self) {
    std::thread sender([&] {
      for (int index = 0; index < kEach; ++index) {
        self.engine.post(std::string(index * 50, 'a' + self.rank));
        if (index % (2 + self.rank) == 0) std::this_thread::sleep_for(200us);
      }
    });
    auto& rounds = heard[self.rank] = {};
    std::vector<int> counts(self.size);
    while (counts != std::vector(self.size, kEach)) {
      rounds.push_back(self.engine.listen(120s));
      CHECK(!rounds.back().empty());
      for (const auto& [rank, text] : rounds.back()) {
        CHECK(text == std::string(counts[rank]++ * 50, 'a' + rank));
      }
      auto data = self.input(3);  // operations go on between them
      CHECK(self.wait(self.sum(data)) == Status::kDone && self.is_sum(data));
    }
    sender.join();
    CHECK(rounds == heard[0] && !self.engine.has_ended());
    CHECK(self.run(Kind::kBarrier) == Status::kDone);
    if (self.rank != 0) CHECK(self.engine.listen(120s).empty() && self.engine.has_ended());
  });
}

TEST(engine_names_missing_ranks) {
  on_ranks({3}, [](Rank self) {
    auto data = self.input(3);
    OperationPtr early;
    if (self.rank != 2) {
      early = self.sum(data, "late");
      while (self.engine.holdup(*early).missing_ranks != std::vector{2}) {
        CHECK(!self.engine.wait(*early, 1ms));
      }
    }
    CHECK(self.run(Kind::kBarrier) == Status::kDone);
    CHECK(self.wait(early ? early : self.sum(data, "late")) == Status::kDone && self.is_sum(data));
  });
}
