// Ends a rank's part in its job as the process ends, in the way that its exit status calls for.
#pragma once

#include <vector>

#include "links/mpi_library.h"

namespace ringreduce {

// After status 0 the rank waits for the others in MPI_Finalize, if it has a `world`. After any
// other it must not, or a failed job would hang: it says who failed, and has the launcher end the
// job. It reports either on ringrun's pipe, unless `report_fd` is -1. Python's atexit cannot see
// the status, hence native code. Call this once.
void end_rank_at_exit(std::shared_ptr<MpiCommunicator> world, std::string who, int report_fd);

// Makes the exit handler fail even after status 0, as other ranks may never come to their end.
void abort_job_at_exit();

// Ends this process, and those that it started, once the launcher that `pidfd` refers to has ended.
// It first removes `files`, which the launcher would have cleared away.
void end_with_launcher(int pidfd, std::vector<std::string> files);

}  // namespace ringreduce
