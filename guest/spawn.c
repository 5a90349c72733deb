#include "spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "budget.h"
#include "mark.h"

#define DEFAULT_PATH "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

/* musl has no kernel headers. */
#define NR_CLONE3 435
#define NR_CLOSE_RANGE 436
#define INTO_CGROUP (1ULL << 33)

struct clone3_arguments {
	uint64_t flags, pidfd, child_tid, parent_tid, exit_signal, stack, stack_size, tls;
	uint64_t set_tid, set_tid_size, cgroup;
};

/* The child borrows the agent's memory until it execs, so no page table is copied. */
static char child_stack[32 << 10] __attribute__((aligned(16)));

static const char *find_variable(char **env, const char *prefix)
{
	size_t size = strlen(prefix);

	for (; *env; env++)
		if (!strncmp(*env, prefix, size))
			return *env + size;
	return NULL;
}

static void default_variable(char **env, char *storage, const char *prefix, const char *value)
{
	if (find_variable(env, prefix))
		return;
	strcpy(stpcpy(storage, prefix), value);
	while (*env)
		env++;
	env[0] = storage;
	env[1] = NULL;
}

static _Noreturn void give_up(const char *program, int error, bool exists)
{
	const char *why = strerror(error), *fix = "";

	if (error == ENOENT && exists) {
		why = "its interpreter is missing";
		fix = "; check its #! line, or build it for this image";
	} else if (error == ENOENT) {
		why = "command not found";
		fix = "; check the name and PATH, or install it in the template";
	} else if (error == EACCES) {
		why = "not executable";
		fix = "; chmod +x it, or run it through its interpreter";
	} else if (error == ENOEXEC) {
		why = "not a program";
		fix = "; give it a #! line, or run it through its interpreter";
	} else if (error == E2BIG) {
		fix = "; pass large data in a file or on stdin";
	}
	/* The agent is frozen until this process ends, and a terminal that was sent ^S takes nothing. */
	fcntl(STDERR_FILENO, F_SETFL, O_NONBLOCK);
	dprintf(STDERR_FILENO, "sandboxd: %.1024s: %s%s\n", program, why, fix);
	_exit(error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN);
}

static _Noreturn void run_program(char **argv, char **env)
{
	const char *program = argv[0], *path = find_variable(env, "PATH=");
	char candidate[PATH_MAX];
	struct stat status;
	int error = ENOENT;
	bool exists = false;

	if (strchr(program, '/')) {
		execve(program, argv, env);
		error = errno;
		give_up(program, error, stat(program, &status) == 0);
	}
	for (const char *end; *program; path = end + 1) {
		end = strchrnul(path, ':');
		if (end - path + strlen(program) + 2 <= sizeof candidate) {
			char *name = mempcpy(candidate, path, end - path);

			strcpy(end > path ? stpcpy(name, "/") : name, program);
			if (stat(candidate, &status) == 0 && !S_ISDIR(status.st_mode)) {
				execve(candidate, argv, env);
				error = errno;
				exists = true;
			}
		}
		if (!*end)
			break;
	}
	give_up(program, error, exists);
}

/* Raw system calls, because libc's would act on the agent's list of threads. */
static bool become(const struct user *user, bool terminal)
{
	if (!user->uid && !user->gid) {
		/* A namespace with a single uid forbids this, and root does as well without. */
		if (user->group_count)
			syscall(SYS_setgroups, user->group_count, user->groups);
		return true;
	}
	/* Otherwise the command could not open /dev/stdout. */
	for (int fd = 0; fd < 3; fd++) {
		struct stat status;

		if (fstat(fd, &status) == 0 && (terminal || S_ISFIFO(status.st_mode)) &&
		    fchown(fd, user->uid, user->gid) < 0 && !terminal)
			return false;
	}
	return syscall(SYS_setgroups, user->group_count, user->groups) == 0 &&
	       syscall(SYS_setgid, user->gid) == 0 && syscall(SYS_setuid, user->uid) == 0;
}

static int child(void *argument)
{
	static const sigset_t no_signals;
	struct spawn *s = argument;

	setsid();
	if (s->cgroup < 0) {
		mark_self(s->mark);
		budget_limit_self();
	}
	for (int fd = 0; fd < 3; fd++)
		dup2(s->stdio[fd], fd);
	if (s->terminal)
		ioctl(STDIN_FILENO, TIOCSCTTY, 0);
	/* Close-on-exec acts only after the agent resumes, and would keep closed pipes in its epoll set. */
	syscall(NR_CLOSE_RANGE, 3, ~0U, 0);
	if (!become(&s->user, s->terminal))
		s->verdict = (struct verdict){CANNOT_BECOME, errno};
	else if (*s->cwd && chdir(s->cwd) < 0)
		s->verdict = (struct verdict){BAD_CWD, errno};
	if (s->verdict.refusal)
		_exit(EXIT_CANNOT_RUN);
	sigprocmask(SIG_SETMASK, &no_signals, NULL);
	run_program(s->argv, s->env);
}

/* Moving a process into a cgroup afterwards would wait for an RCU grace period. */
static pid_t clone_into_cgroup(struct spawn *s)
{
	struct clone3_arguments arguments = {
		.flags = CLONE_VM | CLONE_VFORK | INTO_CGROUP,
		.exit_signal = SIGCHLD,
		.stack = (uintptr_t)child_stack,
		.stack_size = sizeof child_stack,
		.cgroup = s->cgroup,
	};
	long result = NR_CLONE3;

#ifndef __x86_64__
#error "the agent calls clone3 in x86-64 assembly"
#endif
	__asm__ volatile("syscall\n\t"
			 "test %%rax, %%rax\n\t"
			 "jnz 1f\n\t"
			 "mov %%rdx, %%rdi\n\t"
			 "call *%%rbx\n"
			 "1:"
			 : "+a"(result)
			 : "D"(&arguments), "S"(sizeof arguments), "d"(s), "b"(child)
			 : "rcx", "r11", "cc", "memory");
	if (result >= 0)
		return result;
	errno = -result;
	return -1;
}

pid_t spawn(struct spawn *s)
{
	char home[sizeof s->user.home + 8], user[sizeof s->user.name + 8], logname[sizeof user];
	char path[sizeof "PATH=" DEFAULT_PATH];

	default_variable(s->env, path, "PATH=", DEFAULT_PATH);
	default_variable(s->env, home, "HOME=", s->user.home);
	default_variable(s->env, user, "USER=", s->user.name);
	default_variable(s->env, logname, "LOGNAME=", s->user.name);
	if (s->cgroup >= 0)
		return clone_into_cgroup(s);
	return clone(child, child_stack + sizeof child_stack, CLONE_VM | CLONE_VFORK | SIGCHLD, s);
}
