#include "mark.h"

#include <dirent.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/resource.h>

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
static uint64_t kill_marked(DIR *proc, uint64_t mark)
{
	uint64_t digest = 0;

	rewinddir(proc);
	for (struct dirent *entry; (entry = readdir(proc));) {
		pid_t pid = atoi(entry->d_name);

		if (pid > 1 && mark_of(pid) == mark) {
			kill(pid, SIGKILL);
			digest = digest * 1000003 + pid;
		}
	}
	return digest;
}

void mark_kill(uint64_t mark)
{
	DIR *proc = opendir("/proc");
	uint64_t before, found = 0;

	if (!proc)
		return;
	/* A killed process cannot fork, so two passes that find the same ones have found all. */
	do {
		before = found;
		found = kill_marked(proc, mark);
	} while (found != before);
	closedir(proc);
}
