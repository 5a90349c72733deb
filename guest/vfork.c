#include "vfork.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "fs.h"

#ifndef __x86_64__
#error "the agent makes these system calls in x86-64 assembly"
#endif

/* musl has no kernel headers. */
#define NR_CLONE3 435
#define INTO_CGROUP (1ULL << 33)
#define FUTEX_WAIT 0

#define FLAGS (CLONE_VM | CLONE_CHILD_CLEARTID)
#define CHECK_EVERY_NS 50000000

struct clone3_arguments {
	uint64_t flags, pidfd, child_tid, parent_tid, exit_signal, stack, stack_size, tls;
	uint64_t set_tid, set_tid_size, cgroup;
};

static char child_stack[32 << 10] __attribute__((aligned(16)));
/* The kernel clears it when the child gives the memory back. */
static volatile int borrowed;

/* Either clone or clone3: the first takes the word to clear in r10, and neither reads rdx here. */
static long raw_clone(long number, uintptr_t first, uintptr_t second, int (*child)(void *), void *argument)
{
	register volatile int *word __asm__("r10") = &borrowed;

	__asm__ volatile("syscall\n\t"
			 "test %%rax, %%rax\n\t"
			 "jnz 1f\n\t"
			 "mov %%rdx, %%rdi\n\t"
			 "call *%%rbx\n"
			 "1:"
			 : "+a"(number)
			 : "D"(first), "S"(second), "d"(argument), "b"(child), "r"(word)
			 : "rcx", "r11", "cc", "memory");
	return number;
}

/* Not through libc, which would set the errno that the child shares. */
static void wait_a_while(void)
{
	static const struct timespec patience = {0, CHECK_EVERY_NS};
	register const struct timespec *timeout __asm__("r10") = &patience;
	long number = SYS_futex;

	__asm__ volatile("syscall"
			 : "+a"(number)
			 : "D"(&borrowed), "S"(FUTEX_WAIT), "d"(1), "r"(timeout)
			 : "rcx", "r11", "cc", "memory");
}

static bool is_frozen(int cgroup)
{
	char text[64];
	int events = cgroup < 0 ? -1 : openat(cgroup, "cgroup.events", O_RDONLY | O_CLOEXEC);

	if (events < 0)
		return false;
	read_start(events, text, sizeof text);
	close(events);
	return number_after(text, "frozen ");
}

/* Under CLONE_VFORK, `kill -STOP -1` or a frozen cgroup would silence the agent, and lose the sandbox. */
static void wait_for_memory(pid_t pid, int cgroup)
{
	for (wait_a_while(); borrowed; wait_a_while()) {
		siginfo_t state = {0};

		waitid(P_PID, pid, &state, WSTOPPED | WEXITED | WNOHANG | WNOWAIT);
		if (state.si_pid && state.si_code != CLD_STOPPED && state.si_code != CLD_TRAPPED)
			return;
		if (borrowed && (state.si_pid || is_frozen(cgroup)))
			kill(pid, SIGKILL);
	}
}

pid_t vfork_into(int cgroup, int (*child)(void *), void *argument)
{
	struct clone3_arguments into = {
		.flags = FLAGS | INTO_CGROUP,
		.child_tid = (uintptr_t)&borrowed,
		.exit_signal = SIGCHLD,
		.stack = (uintptr_t)child_stack,
		.stack_size = sizeof child_stack,
		.cgroup = cgroup,
	};

	borrowed = 1;
	/* Moving a process into a cgroup afterwards would wait for an RCU grace period. */
	long pid = cgroup >= 0 ? raw_clone(NR_CLONE3, (uintptr_t)&into, sizeof into, child, argument) :
				 raw_clone(SYS_clone, FLAGS | SIGCHLD, into.stack + into.stack_size, child, argument);

	if (pid < 0) {
		errno = -pid;
		return -1;
	}
	wait_for_memory(pid, cgroup);
	return pid;
}
