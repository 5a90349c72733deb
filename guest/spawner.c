/*
 * On the host, the launcher's way to fork: this process is so small that a copy of it costs next to nothing.
 * Each child is born the launcher's own. sandboxd/host/launcher/spawner.py is the other end.
 */
#include "spawner.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define INTO_CGROUP 0x200000000ULL
#define MOST_WORDS 256

/* A descriptor's index among those that come with the packet. The console is the first, so 0 is none. */
static struct {
	uint32_t namespace, cgroup, confined, arguments;
	unsigned char cpus[1024];
	/* The arguments and then the environment, each with its NUL. */
	char words[16384];
} request;

static void become(const int *fds, char **argv)
{
	int null = open("/dev/null", O_RDONLY | O_CLOEXEC);
	int score = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);

	if (dup2(fds[0], 1) >= 0 && dup2(fds[0], 2) >= 0 && dup2(null, 0) >= 0 && setsid() >= 0 &&
	    write(score, "500", 3) >= 0 && !(request.namespace && setns(fds[request.namespace], CLONE_NEWNET)) &&
	    !(request.confined && sched_setaffinity(0, sizeof(request.cpus), (cpu_set_t *)request.cpus)) &&
	    !prctl(PR_SET_PDEATHSIG, SIGKILL))
		execve(argv[0], argv, argv + request.arguments + 1);
	dprintf(2, "cannot start %s: %s\n", argv[0], strerror(errno));
	_exit(127);
}

/* The child's pid, or minus the error. */
static int32_t start(const int *fds, const char *end)
{
	char *list[MOST_WORDS + 2] = {0};
	uint32_t count = 0;

	for (char *word = request.words; word < end && count < MOST_WORDS; word += strlen(word) + 1, count++)
		list[count + (count >= request.arguments)] = word;
	uint64_t arguments[11] = {CLONE_PARENT | INTO_CGROUP, [10] = fds[request.cgroup]};
	/* Containers often refuse clone3, and have no cgroup to offer either. */
	long pid = request.cgroup ? syscall(SYS_clone3, arguments, sizeof(arguments))
				  : syscall(SYS_clone, CLONE_PARENT | SIGCHLD, 0, 0, 0, 0);

	if (!pid)
		become(fds, list);
	return pid < 0 ? -errno : pid;
}

int serve_spawns(void)
{
	/* The first answer only says that this is ready. */
	for (int32_t answer = 0; write(0, &answer, sizeof(answer)) > 0;) {
		int fds[3];
		_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(fds))];
		struct iovec buffer = {&request, sizeof(request)};
		struct msghdr message = {
			.msg_iov = &buffer, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof(control)};
		ssize_t size = recvmsg(0, &message, MSG_CMSG_CLOEXEC);
		struct cmsghdr *header = CMSG_FIRSTHDR(&message);

		if (size <= 0 || !header || message.msg_flags & (MSG_TRUNC | MSG_CTRUNC))
			break;
		size_t count = (header->cmsg_len - CMSG_LEN(0)) / sizeof(int);

		memcpy(fds, CMSG_DATA(header), count * sizeof(int));
		answer = start(fds, (char *)&request + size);
		while (count)
			close(fds[--count]);
	}
	return 0;
}
