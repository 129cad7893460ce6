# Runs one rank under Hydra, which reports a rank that was killed by its process id alone.
# Hydra signals the whole process group, so the rank gets these without our passing them on.
trap 'stopped_by_launcher=1' INT TERM HUP
trap : USR1 USR2
eval "$_RINGREDUCE_COMMAND"
status=$?
if [ "$status" -gt 128 ] && [ -z "$stopped_by_launcher" ] && signal=$(kill -l "$status" 2>/dev/null); then
  echo "ringreduce: rank $PMI_RANK on $(uname -n) was killed by SIG$signal; ending the job" >&2
  # Hydra may overlook a process that merely exits, and leave the other ranks running.
  kill -KILL $$
fi
exit "$status"
