#include "process/exit.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "process/threads.h"

namespace ringreduce {
namespace {

struct OwnRank {
  std::shared_ptr<MpiCommunicator> world;
  std::string who;
  int report_fd;
  pid_t pid;
};

std::atomic<bool> must_abort{false};

// MPICH's launcher drops output that it has not read by the time it is told to abort.
void let_launcher_read(int fd) {
  int unread = 0;
  for (int tries = 0; tries < 500 && ioctl(fd, FIONREAD, &unread) == 0 && unread > 0; ++tries) {
    usleep(1000);
  }
}

void end_rank(int status, void* argument) {
  const OwnRank& own = *static_cast<OwnRank*>(argument);
  if (getpid() != own.pid || (own.world && own.world->finalized())) return;
  status &= 0xFF;
  const bool is_overruled = status == 0 && must_abort;
  if (is_overruled) status = 1;
  if (status != 0) {
    std::fprintf(stderr, "ringreduce: %s failed with status %d; ending the job\n", own.who.c_str(),
                 status);
  }
  std::fflush(nullptr);
  const bool reported = own.report_fd >= 0 && dprintf(own.report_fd, "exiting %d\n", status) > 0;
  if (status == 0) return own.world ? own.world->finalize() : void();
  // ringrun ends the job itself, and may first let the other ranks save their work.
  if (reported || !own.world) return is_overruled ? _exit(status) : void();
  let_launcher_read(STDOUT_FILENO);
  let_launcher_read(STDERR_FILENO);
  own.world->abort(status);
}

}  // namespace

void end_rank_at_exit(std::shared_ptr<MpiCommunicator> world, std::string who, int report_fd) {
  static OwnRank* const own = new OwnRank{std::move(world), std::move(who), report_fd, getpid()};
#if defined(__GLIBC__)
  on_exit(end_rank, own);
#else
  std::atexit([] { end_rank(0, own); });  // Only abort_job_at_exit() tells of a failure.
#endif
}

void abort_job_at_exit() { must_abort = true; }

void end_with_launcher(int pidfd, std::vector<std::string> files) {
  start_helper_thread([pidfd, files = std::move(files)] {
    pollfd launcher{pidfd, POLLIN, 0};
    while (poll(&launcher, 1, -1) < 0 && errno == EINTR) continue;
    if (!(launcher.revents & POLLIN)) return;
    for (const std::string& file : files) unlink(file.c_str());
    kill(getpgrp() == getpid() ? 0 : getpid(), SIGKILL);
    _exit(128 + SIGKILL);
  }).detach();
}

}  // namespace ringreduce
