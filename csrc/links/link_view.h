// Some of a link's ranks, numbered afresh, so that a ring can run over just those.
#pragma once

#include <algorithm>
#include <vector>

#include "links/link.h"

namespace ringreduce {

class LinkView final : public Link {
 public:
  // The link's own rank must be among the `members`.
  LinkView(std::shared_ptr<Link> whole, std::vector<int> members)
      : Link(std::find(members.begin(), members.end(), whole->rank()) - members.begin(),
             members.size(), whole->packet_bytes()),
        whole_(std::move(whole)),
        members_(std::move(members)) {}

  std::optional<Packet> try_acquire() override { return whole_->try_acquire(); }
  void send(int peer, const Packet& packet) override { whole_->send(members_[peer], packet); }
  std::optional<Packet> try_receive(int peer) override {
    return whole_->try_receive(members_[peer]);
  }
  void release(const Packet& packet) override { whole_->release(packet); }
  bool has_mail() override { return whole_->has_mail(); }
  bool flush() override { return whole_->flush(); }

 private:
  std::shared_ptr<Link> whole_;
  std::vector<int> members_;
};

}  // namespace ringreduce
