// The rounds of ranks that do not all share memory, which take few steps.
//
// This is Bruck's allgather with radix 8. In each step a rank passes all that it knows to up to 7
// peers, which multiplies what everyone knows by 8. Up to 8 ranks take one step, and 1,024 take 4.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "engine/rounds.h"

namespace ringreduce {

class Exchange final : public Rounds {
 public:
  explicit Exchange(Link& link) : link_(link) {}

  bool requested() override { return link_.has_mail(); }
  void start(std::string_view words, const Operation* payload = nullptr) override;
  bool advance() override;
  bool done() const override { return !running_; }
  std::string_view message(int rank) const override;
  int awaited_peer() const override;
  bool awaited_peer_relays() const override { return stride_ > 1; }

 private:
  bool send_wake_ups();
  bool send_step();
  bool receive_step();
  void begin_step();
  void index_messages();
  int peers_in_step() const;

  Link& link_;
  // This holds this rank's message, then the previous rank's, and so on. A length precedes each.
  std::string known_;
  std::vector<size_t> offsets_;  // These are the messages' starts in known_, and then its end.
  int stride_ = 1;               // This many messages were known when the step began.
  int peers_sent_ = 0;
  size_t bytes_sent_ = 0;  // This counts only what the current peer was sent.
  int peers_received_ = 0;
  int wake_up_stride_ = 0;
  bool running_ = false;
};

}  // namespace ringreduce
