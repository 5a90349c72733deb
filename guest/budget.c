#include "budget.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "command.h"
#include "fatal.h"
#include "fs.h"
#include "loop.h"
#include "mark.h"

/* A process can fault in some tens of MiB in this time. */
#define SAMPLE_NS 20000000

struct census {
	uint64_t kib, largest_kib;
	pid_t largest;
	unsigned processes;
};

static uint64_t memory_kib, process_limit;
static int timer = -1;
static bool watching;
static DIR *proc;
static pid_t victim;

/* Sums two fields, in KiB, of one file of every process but the agent. */
static struct census take_census(const char *file, const char *anonymous, const char *shared)
{
	struct census census = {0};
	char path[48], text[4096];

	rewinddir(proc);
	for (struct dirent *entry; (entry = readdir(proc));) {
		pid_t pid = atoi(entry->d_name);

		if (pid <= 1)
			continue;
		census.processes++;
		snprintf(path, sizeof path, "%d/%s", pid, file);
		int fd = openat(dirfd(proc), path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);

		read_start(fd, text, sizeof text);
		close(fd);
		uint64_t kib = number_after(text, anonymous) + number_after(text, shared);

		/* What the last victim holds is about to be free. */
		if (pid == victim)
			continue;
		census.kib += kib;
		if (kib > census.largest_kib) {
			census.largest_kib = kib;
			census.largest = pid;
		}
	}
	return census;
}

static void sample_soon(void)
{
	/* One shot, so that a slow census cannot take all of the agent's time. */
	timerfd_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = SAMPLE_NS}, NULL);
}

static void on_timer(int fd, uint32_t events, void *context)
{
	uint64_t expirations;

	(void)events, (void)context;
	if (read(fd, &expirations, sizeof expirations) < 0)
		return;
	if (victim && kill(victim, 0) < 0)
		victim = 0;
	struct census census = take_census("status", "\nRssAnon:", "\nRssShmem:");

	/* That was cheap, but counts a page once for each fork that shares it. */
	if (census.kib > memory_kib)
		census = take_census("smaps_rollup", "\nPss_Anon:", "\nPss_Shmem:");
	if (census.kib > memory_kib) {
		victim = census.largest;
		commands_note_oom_kill(mark_of(victim));
		kill(victim, SIGKILL);
	}
	if ((watching = census.processes))
		sample_soon();
}

void budget_init(uint64_t memory_bytes, uint64_t processes)
{
	memory_kib = memory_bytes >> 10;
	/* The agent keeps some back, so that it can start a command beside a fork bomb. */
	process_limit = processes - processes / 8;
	timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
	proc = opendir("/proc");
	if (timer < 0 || !proc)
		fatal("cannot watch the sandbox's memory");
	loop_watch(timer, EPOLLIN, on_timer, NULL);
}

void budget_watch(void)
{
	if (timer < 0 || watching)
		return;
	watching = true;
	sample_soon();
}

void budget_limit_self(void)
{
	/* Since Linux 5.14 this is counted in each user namespace, and so in each sandbox. */
	if (process_limit)
		prlimit(0, RLIMIT_NPROC, &(struct rlimit){process_limit, process_limit}, NULL);
}
