// Ends MPI as the process ends, in the way that its exit status calls for.
#pragma once

#include <vector>

#include "links/mpi_library.h"

namespace ringreduce {

// After status 0 the rank waits for the others in MPI_Finalize. After any other it must not, or a
// failed job would hang: it says who failed and aborts the job. Python's atexit cannot see the
// status, hence native code. Call this once.
void end_mpi_at_exit(std::shared_ptr<MpiCommunicator> world, std::string who);

// Say on ringrun's pipe how MPI ends and, before aborting, give it time to end the job itself.
void report_failure_to(int fd);

// Abort even after status 0, because other ranks may never reach MPI_Finalize.
void abort_job_at_exit();

// Ends this process, and those that it started, once the process that `pidfd` refers to has ended.
// First removes the files that it would have cleared away.
void end_with_launcher(int pidfd, std::vector<std::string> files);

}  // namespace ringreduce
