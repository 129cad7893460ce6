// Gives every rank one message from every other. That is one *round* of the engine.
#pragma once

#include <string_view>

#include "links/link.h"
#include "operations/operation.h"

namespace ringreduce {

class Rounds {
 public:
  virtual ~Rounds() = default;

  // Has another rank begun a round that this one has yet to start?
  virtual bool requested() = 0;
  // The message is `words`, and then the data of the operation with a `payload`, if there is one.
  virtual void start(std::string_view words, const Operation* payload) = 0;

  // Does what it can without blocking, and says whether that was anything.
  virtual bool advance() = 0;
  virtual bool done() const = 0;

  // The view is valid from done() until the next start().
  virtual std::string_view message(int rank) const = 0;

  // The peer whose message this rank is waiting for, or -1.
  virtual int awaited_peer() const = 0;
  // Does that peer pass on other ranks' messages, for which it may itself be waiting?
  virtual bool awaited_peer_relays() const { return false; }
};

// The transport must outlive what this returns.
std::unique_ptr<Rounds> make_rounds(const Transport& transport);

void append_payload(std::string& message, const Operation* payload);

}  // namespace ringreduce
