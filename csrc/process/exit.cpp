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
  pid_t pid;
};

constexpr unsigned kSecondsForRingrun = 5;

std::atomic<bool> must_abort{false};
std::atomic<int> report_fd{-1};

// MPICH's launcher drops output that it has not read by the time it is told to abort.
void let_launcher_read(int fd) {
  int unread = 0;
  for (int tries = 0; tries < 500 && ioctl(fd, FIONREAD, &unread) == 0 && unread > 0; ++tries) {
    usleep(1000);
  }
}

void end_mpi(int status, void* argument) {
  const OwnRank& own = *static_cast<OwnRank*>(argument);
  if (getpid() != own.pid) return;
  status &= 0xFF;
  const bool finalized = own.world->finalized();
  if (finalized || (status == 0 && !must_abort)) {
    if (report_fd >= 0) dprintf(report_fd, "left\n");
    if (!finalized) own.world->finalize();
    return;
  }
  if (status == 0) status = 1;
  std::fprintf(stderr, "ringreduce: %s failed with status %d; ending the job\n", own.who.c_str(),
               status);
  std::fflush(nullptr);
  if (report_fd >= 0 && dprintf(report_fd, "failed %d\n", status) > 0) sleep(kSecondsForRingrun);
  let_launcher_read(STDOUT_FILENO);
  let_launcher_read(STDERR_FILENO);
  own.world->abort(status);
}

}  // namespace

void end_mpi_at_exit(std::shared_ptr<MpiCommunicator> world, std::string who) {
  static OwnRank* const own = new OwnRank{std::move(world), std::move(who), getpid()};
#if defined(__GLIBC__)
  on_exit(end_mpi, own);
#else
  std::atexit([] { end_mpi(0, own); });  // Only abort_job_at_exit() tells of a failure.
#endif
}

void report_failure_to(int fd) { report_fd = fd; }

void abort_job_at_exit() { must_abort = true; }

void end_with_launcher(int pidfd, std::vector<std::string> files) {
  start_helper_thread([pidfd, files = std::move(files)] {
    pollfd launcher{pidfd, POLLIN, 0};
    while (poll(&launcher, 1, -1) < 0 && errno == EINTR) continue;
    if (!(launcher.revents & POLLIN)) return;
    for (const std::string& file : files) unlink(file.c_str());
    kill(getpgrp() == getpid() ? 0 : getpid(), SIGKILL);
  }).detach();
}

}  // namespace ringreduce
