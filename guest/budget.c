#include "budget.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "command.h"
#include "fatal.h"
#include "fs.h"
#include "loop.h"
#include "mark.h"
#include "processes.h"

/* A process can fault in some tens of MiB in this time. */
#define SAMPLE_NS 20000000
#define CONFIRMATIONS 3
#define KCMP_VM 1 /* musl has no kernel headers */

struct census {
	uint64_t kib, largest_kib;
	pid_t largest;
	unsigned processes;
};

static uint64_t memory_kib, process_limit;
static int timer = -1;
static bool watching;
static pid_t victim;

/* Cheap, but counts a page once for each fork that shares it. */
static uint64_t resident_kib(pid_t pid)
{
	char text[4096];

	process_read(pid, "status", text, sizeof text);
	return number_after(text, "\nRssAnon:") + number_after(text, "\nRssShmem:");
}

static uint64_t proportional_kib(pid_t pid)
{
	char text[4096];

	/* Between vfork and exec, a child shows all of its parent's memory as its own. */
	process_read(pid, "status", text, sizeof text);
	if (syscall(SYS_kcmp, pid, number_after(text, "\nPPid:"), KCMP_VM, 0, 0) == 0)
		return 0;
	process_read(pid, "smaps_rollup", text, sizeof text);
	return number_after(text, "\nPss_Anon:") + number_after(text, "\nPss_Shmem:");
}

/* Of the processes with this mark; zero is all. */
static struct census take_census(uint64_t (*measure)(pid_t), uint64_t mark)
{
	struct census census = {0};

	for (pid_t pid = processes_first(); pid; pid = processes_next()) {
		if (mark && mark_of(pid) != mark)
			continue;
		/* What the last victim holds is about to be free. */
		uint64_t kib = pid == victim ? 0 : measure(pid);

		census.processes++;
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

/* Returns the number of processes. */
static unsigned enforce(uint64_t mark, uint64_t limit_kib)
{
	struct census census = take_census(resident_kib, mark);

	/* Shares shift when a process forks or exits during a census, so one alone is no proof. */
	for (int i = 0; i < CONFIRMATIONS && census.kib > limit_kib; i++)
		census = take_census(proportional_kib, mark);
	if (census.kib > limit_kib) {
		victim = census.largest;
		commands_note_oom_kill(mark_of(victim));
		kill(victim, SIGKILL);
	}
	return census.processes;
}

static void on_timer(int fd, uint32_t events, void *context)
{
	uint64_t expirations;

	(void)events, (void)context;
	if (read(fd, &expirations, sizeof expirations) < 0)
		return;
	if (victim && kill(victim, 0) < 0)
		victim = 0;
	for (const struct command *c = commands_first(); c; c = c->next)
		if (c->memory_limit && c->pid)
			enforce(c->mark, c->memory_limit >> 10);
	if ((watching = enforce(0, memory_kib)))
		sample_soon();
}

void budget_init(uint64_t memory_bytes, uint64_t processes)
{
	memory_kib = memory_bytes >> 10;
	/* The agent keeps some back, so that it can start a command beside a fork bomb. */
	process_limit = processes - processes / 8;
	timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
	if (timer < 0)
		fatal("cannot watch the sandbox's memory");
	loop_watch(timer, EPOLLIN, on_timer, NULL);
}

uint64_t budget_memory(void)
{
	return memory_kib << 10;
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
