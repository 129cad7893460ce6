// Gives every rank one short message from every other, in few steps.
//
// This is Bruck's allgather with radix 8. In each step a rank passes all that it knows to up to 7
// peers, which multiplies what everyone knows by 8. Up to 8 ranks take one step, and 1,024 take 4.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "links/link.h"

namespace ringreduce {

class Exchange {
 public:
  explicit Exchange(Link& link) : link_(link) {}

  // Has another rank begun an exchange that this one has yet to start?
  bool requested() { return link_.has_mail(); }
  void start(std::string_view message);

  // Does what it can without blocking, and says whether that was anything.
  bool advance();
  bool done() const { return !running_; }

  // The view is valid from done() until the next start().
  std::string_view message(int rank) const;

  // The peer whose message this rank is waiting for, or -1.
  int awaited_peer() const;
  // Does that peer pass on other ranks' messages, for which it may itself be waiting?
  bool awaited_peer_relays() const { return stride_ > 1; }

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
