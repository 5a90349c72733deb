#include "spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "blame.h"
#include "budget.h"
#include "mark.h"
#include "overlay.h"
#include "vfork.h"

#define DEFAULT_PATH "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

/* musl has no kernel headers. */
#define NR_CLOSE_RANGE 436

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

static _Noreturn void fail(int status, const char *subject, const char *why, const char *more)
{
	/* The agent waits until this process ends, and a terminal that was sent ^S takes nothing. */
	fcntl(STDERR_FILENO, F_SETFL, O_NONBLOCK);
	dprintf(STDERR_FILENO, "sandboxd: %.1024s: %s%s\n", subject, why, more);
	_exit(status);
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
	}
	fail(error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN, program, why, fix);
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

/* What the sandbox's own code may have ruined is a result. Only the caller's mistake is refused. */
static void take_user_and_directory(struct spawn *s)
{
	struct verdict verdict = s->user.verdict;

	if (!verdict.refusal && !become(&s->user, s->terminal)) {
		verdict = (struct verdict){CANNOT_BECOME, errno};
		if (errno != EINVAL && errno != EPERM)
			fail(EXIT_CANNOT_RUN, s->user.name, "cannot run as this user: ", strerror(errno));
	}
	if (verdict.refusal && blame_sandbox_for_accounts())
		fail(EXIT_CANNOT_RUN, s->user.name, "cannot run as this user", "; check /etc/passwd and /etc/group");
	if (!verdict.refusal && *s->cwd && chdir(s->cwd) < 0) {
		verdict = (struct verdict){BAD_CWD, errno};
		if (blame_sandbox_for_directory(s->cwd, verdict.error))
			fail(EXIT_CANNOT_RUN, s->cwd, "cannot use it as the working directory: ", strerror(verdict.error));
	}
	if ((s->verdict = verdict).refusal)
		_exit(EXIT_CANNOT_RUN);
}

static void limit_stack(uint64_t bytes)
{
	struct rlimit limit;

	if (bytes && prlimit(0, RLIMIT_STACK, NULL, &limit) == 0) {
		limit.rlim_cur = MIN(bytes, limit.rlim_max);
		prlimit(0, RLIMIT_STACK, &limit, NULL);
	}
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
	if (s->lend_overlay)
		overlay_lend();
	/* Close-on-exec acts only after the agent resumes, and would keep closed pipes in its epoll set. */
	syscall(NR_CLOSE_RANGE, s->lend_overlay ? AFTER_LENT : 3, ~0U, 0);
	limit_stack(s->stack_limit);
	take_user_and_directory(s);
	sigprocmask(SIG_SETMASK, &no_signals, NULL);
	run_program(s->argv, s->env);
}

pid_t spawn(struct spawn *s)
{
	char home[sizeof s->user.home + 8], user[sizeof s->user.name + 8], logname[sizeof user];
	char path[sizeof "PATH=" DEFAULT_PATH], term[sizeof "TERM=xterm"];
	char name[HOST_NAME_MAX + 1], hostname[sizeof "HOSTNAME=" + sizeof name];

	gethostname(name, sizeof name);
	default_variable(s->env, hostname, "HOSTNAME=", name);
	default_variable(s->env, path, "PATH=", DEFAULT_PATH);
	default_variable(s->env, home, "HOME=", s->user.home);
	default_variable(s->env, user, "USER=", s->user.name);
	default_variable(s->env, logname, "LOGNAME=", s->user.name);
	if (s->terminal)
		default_variable(s->env, term, "TERM=", "xterm");
	return vfork_into(s->cgroup, child, s);
}
