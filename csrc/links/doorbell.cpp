#include "links/doorbell.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace ringreduce {

void Doorbell::sleep(uint32_t rings_seen, std::chrono::nanoseconds limit) {
  const timespec timeout{limit.count() / 1'000'000'000, limit.count() % 1'000'000'000};
  syscall(SYS_futex, &rings_, FUTEX_WAIT, rings_seen, &timeout, nullptr, 0);
}

void Doorbell::wake_listeners() {
  rings_.fetch_add(1);
  syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace ringreduce
