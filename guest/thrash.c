#include "thrash.h"

#include <fcntl.h>
#include <string.h>
#include <sys/param.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "cgroup.h"
#include "command.h"
#include "fatal.h"
#include "fs.h"
#include "loop.h"
#include "processes.h"

/* Linux reports each half second in which processes waited 100 ms for memory. Until then nothing wakes. */
#define TRIGGER "some 100000 500000"
/* Reports further apart than this are of separate shortages. */
#define GAP_NS 2000000000ULL
/* A process has this long to get past a peak. */
#define PATIENCE_NS 10000000000ULL
/* How often it must have read its whole cache anew in that time. */
#define TURNOVERS 4
#define SAMPLE_NS 50000000
#define PAGE 4096
#define READ_BY_A_FAULT (128 << 10)

static int meminfo = -1, timer = -1;

/* Zero while one is exiting, or its first thread has. Its size is then unknown, and may be about to be free. */
static pid_t largest_in(const struct cgroup *g)
{
	uint64_t most_kib = 0;
	pid_t largest = 0;

	for (pid_t pid = processes_first(); pid; pid = processes_next()) {
		char text[4096];

		if (!cgroup_holds(g, pid))
			continue;
		process_read(pid, "status", text, sizeof text);
		bool ended = strstr(text, "\nState:\tZ") && number_after(text, "\nThreads:") == 1;

		if (!ended && !strstr(text, "\nRssAnon:"))
			return 0;
		uint64_t kib = process_resident_kib(pid);

		/* Zero is for one that has asked to be spared. Otherwise the score is too coarse to choose by. */
		process_read(pid, "oom_score", text, sizeof text);
		if (kib > most_kib && number_after(text, "")) {
			most_kib = kib;
			largest = pid;
		}
	}
	return largest;
}

/* With more room than this, what is read over and over may be data, in a job that will finish. */
static uint64_t least_room(const struct cgroup *g)
{
	return (2 << 20) + g->limit / 32;
}

/* At most this many bytes were read by faults, as opposed to read(2), and not for the first time. */
static uint64_t reread(struct memory from, struct memory to)
{
	return MIN((to.refaults - from.refaults) * PAGE, (to.faults - from.faults) * READ_BY_A_FAULT);
}

/* For all commands together there is nothing to lend, so a shortage that lasts ends the largest. */
static void judge_workload(bool explained)
{
	static uint64_t first_ns, last_ns;
	static struct memory first, last;
	struct cgroup *g = cgroups_workload();
	struct memory all = cgroup_memory(g);
	char text[256];

	/* The agent or the kernel may have taken what is free under the limit. */
	read_start(meminfo, text, sizeof text);
	uint64_t room = MIN(all.cache + all.free, MAX(all.cache, number_after(text, "MemAvailable:") << 10));
	uint64_t now = loop_now_ns();
	bool goes_on = !explained && room < least_room(g) && all.faults > last.faults && now - last_ns <= GAP_NS;
	bool due = now - first_ns >= PATIENCE_NS;
	pid_t victim = goes_on && due && reread(first, all) > TURNOVERS * room ? largest_in(g) : 0;

	if (victim)
		commands_kill_for_memory(victim);
	if (!goes_on || due) {
		first_ns = now;
		first = all;
	}
	last_ns = now;
	last = all;
}

static void sample_soon(void)
{
	timerfd_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = SAMPLE_NS}, NULL);
}

/* A loan is for code. Linux cannot tell, so the limit on data is kept here. */
static void on_timer(int fd, uint32_t events, void *context)
{
	uint64_t expirations;

	(void)events, (void)context;
	if (read(fd, &expirations, sizeof expirations) < 0)
		return;
	for (struct cgroup *g = cgroups_first_limited(); g; g = g->next_limited) {
		if (!g->loan || cgroup_is_empty(g))
			continue;
		pid_t victim = cgroup_memory(g).data > g->limit ? largest_in(g) : 0;

		/* Another may have ended during the search. */
		if (victim && cgroup_memory(g).data > g->limit)
			commands_kill_for_memory(victim);
		sample_soon();
	}
}

static void on_pressure(int fd, uint32_t events, void *context)
{
	bool explained = false;

	(void)fd, (void)events, (void)context;
	for (struct cgroup *g = cgroups_first_limited(); g; g = g->next_limited) {
		struct memory own = cgroup_memory(g);
		bool faulted = own.faults > g->faults;

		g->faults = own.faults;
		/* Faults at a command's own limit count for all commands too, but say nothing about the others. */
		explained |= faulted && own.free < least_room(g);
		if (faulted && !g->loan && own.cache + own.free < least_room(g)) {
			cgroup_lend(g, least_room(g));
			sample_soon();
		}
	}
	judge_workload(explained);
}

void thrash_init(void)
{
	int pressure = open("/proc/pressure/memory", O_RDWR | O_NONBLOCK | O_CLOEXEC);

	meminfo = open("/proc/meminfo", O_RDONLY | O_CLOEXEC);
	timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
	if (timer < 0)
		fatal("cannot watch the commands' memory");
	loop_watch(timer, EPOLLIN, on_timer, NULL);
	/* A kernel without CONFIG_PSI runs sandboxes all the same. The NUL is part of the trigger. */
	if (write_all(pressure, TRIGGER, sizeof TRIGGER))
		loop_watch(pressure, EPOLLPRI, on_pressure, NULL);
}
