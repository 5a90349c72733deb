#include "mark.h"

#include <signal.h>
#include <stddef.h>
#include <sys/param.h>
#include <sys/resource.h>

#include "processes.h"

uint64_t mark_new(void)
{
	static uint64_t last;
	struct rlimit inherited;

	/* Downwards, because a limit can only be lowered. */
	if (!last && getrlimit(RLIMIT_LOCKS, &inherited) == 0)
		last = MIN(inherited.rlim_max, 1ULL << 40);
	return --last;
}

void mark_self(uint64_t mark)
{
	prlimit(0, RLIMIT_LOCKS, &(struct rlimit){mark, mark}, NULL);
}

uint64_t mark_of(pid_t pid)
{
	struct rlimit limit;

	return prlimit(pid, RLIMIT_LOCKS, NULL, &limit) == 0 ? limit.rlim_max : 0;
}

/* Returns a digest of the processes that it found. */
static uint64_t kill_marked(uint64_t mark)
{
	uint64_t digest = 0;

	for (pid_t pid = processes_first(); pid; pid = processes_next()) {
		if (mark_of(pid) == mark) {
			kill(pid, SIGKILL);
			digest = digest * 1000003 + pid;
		}
	}
	return digest;
}

void mark_kill(uint64_t mark)
{
	uint64_t before, found = 0;

	/* A killed process cannot fork, so two passes that find the same ones have found all. */
	do {
		before = found;
		found = kill_marked(mark);
	} while (found != before);
}
