// Ends MPI as the process ends, in the way that its exit status calls for.
#pragma once

#include <vector>

#include "links/mpi_library.h"

namespace ringreduce {

// After status 0 the rank waits for the others in MPI_Finalize. After any other it must not, or a
// failed job would hang: it says who failed and aborts the job. Python's atexit cannot see the
// status, hence native code. Call this once.
void end_mpi_at_exit(std::shared_ptr<MpiCommunicator> world, std::string who);

// Makes the exit handler report on ringrun's pipe, and give ringrun time to end a failed job.
void report_failure_to(int fd);

// Makes the exit handler abort even after status 0, as other ranks may never reach MPI_Finalize.
void abort_job_at_exit();

// Ends this process, and those that it started, once the launcher that `pidfd` refers to has ended.
// It first removes `files`, which the launcher would have cleared away.
void end_with_launcher(int pidfd, std::vector<std::string> files);

}  // namespace ringreduce
