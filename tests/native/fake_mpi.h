// MPI's point-to-point calls between threads, at their least forgiving: a send is not complete, and
// its buffer is not read, until the receiver has tested the matching receive.
#pragma once

#include <algorithm>
#include <cstring>
#include <list>
#include <mutex>
#include <vector>

#include "check.h"
#include "links/mpi_library.h"

class FakeNetwork {
 public:
  explicit FakeNetwork(int size) : inboxes_(size) {}

  std::shared_ptr<ringreduce::MpiCommunicator> communicator(int rank) {
    return std::make_shared<Endpoint>(*this, rank);
  }

  size_t messages_sent() const { return messages_sent_; }

 private:
  struct Message {
    int sender, tag, bytes;
    const void* from;
    void* to = nullptr;  // set once a receive has matched
    bool delivered = false;
  };

  class Endpoint final : public ringreduce::MpiCommunicator {
   public:
    Endpoint(FakeNetwork& network, int rank) : network_(network), rank_(rank) {}

    void isend(const void* data, int bytes, int peer, int tag, bool, Request& request) override {
      const std::lock_guard lock(network_.mutex_);
      auto message = std::make_shared<Message>(Message{rank_, tag, bytes, data});
      network_.inboxes_[peer].push_back(message);
      ++network_.messages_sent_;
      open_[request = ++requests_] = message;
    }

    void irecv(void* data, int bytes, int peer, int tag, Request& request) override {
      const std::lock_guard lock(network_.mutex_);
      const auto found = find(peer, tag);
      CHECK(found != inbox().end() && (*found)->bytes <= bytes);
      (*found)->to = data;
      open_[request = ++requests_] = *found;
      inbox().erase(found);
    }

    bool iprobe(int peer, int tag) override {
      const std::lock_guard lock(network_.mutex_);
      return find(peer, tag) != inbox().end();
    }

    bool test(Request& request) override {
      const std::lock_guard lock(network_.mutex_);
      Message& message = *open_.at(request);
      // As in MPI, any call makes progress on all of this rank's receives.
      for (auto& [number, other] : open_) {
        if (other->sender == rank_ || other->delivered) continue;
        std::memcpy(other->to, other->from, other->bytes);
        other->delivered = true;
      }
      if (!message.delivered) return false;
      open_.erase(request);
      return true;
    }

    bool finalized() override { return false; }
    void finalize() override { std::abort(); }
    void abort(int) override { std::abort(); }

   private:
    using Inbox = std::list<std::shared_ptr<Message>>;

    Inbox& inbox() { return network_.inboxes_[rank_]; }
    Inbox::iterator find(int peer, int tag) {
      return std::find_if(inbox().begin(), inbox().end(), [&](const auto& message) {
        return message->tag == tag && (peer == kAnyPeer || message->sender == peer);
      });
    }

    FakeNetwork& network_;
    int rank_;
    Request requests_ = 0;
    std::map<Request, std::shared_ptr<Message>> open_;
  };

  std::mutex mutex_;
  std::vector<std::list<std::shared_ptr<Message>>> inboxes_;
  size_t messages_sent_ = 0;
};
