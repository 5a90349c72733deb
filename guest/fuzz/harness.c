/*
 * Feeds the agent's request handling from stdin, and copies its replies to stdout.
 * Processes are pretended. Files are real, so tests/unit/test_agent_fuzz.py runs this under bubblewrap.
 */
#include "../connection.c"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/un.h>
#include <sys/wait.h>

#include "../fatal.h"
#include "../fs.h"
#include "../processes.h"
#include "../spawn.h"

#define MAX_PRETENDED 8

/* A record is a `struct header` and its body. This kind is a whole connection; any other is one request. */
#define STREAM UINT32_MAX

static const struct sockaddr_un address = {AF_UNIX, "\0agent"};
static struct {
	pid_t pid;
	int stdio[3];
} pretended[MAX_PRETENDED];
static size_t running;

pid_t spawn(struct spawn *s)
{
	static pid_t last = 100;
	char **end = s->env;

	if (running == MAX_PRETENDED) {
		errno = EAGAIN;
		return -1;
	}
	s->verdict = s->user.verdict;
	/* Touch all that the real one does. */
	fcntl(s->stdio[2], F_SETFL, O_NONBLOCK);
	write_all(s->stdio[2], s->cwd, strnlen(s->cwd, 4096));
	for (char **word = s->argv; *word; word++)
		last += strlen(*word) & 1;
	while (*end)
		last += strlen(*end++) & 1;
	memset(end, 0, (SPAWN_EXTRA_ENV + 1) * sizeof *end);
	for (int i = 0; i < 3; i++)
		fcntl(pretended[running].stdio[i] = dup(s->stdio[i]), F_SETFL, O_NONBLOCK);
	return pretended[running++].pid = ++last;
}

int __wrap_kill(pid_t pid, int number)
{
	(void)pid, (void)number;
	return 0;
}

pid_t __wrap_wait4(pid_t which, int *status, int options, struct rusage *usage)
{
	(void)which, (void)options;
	if (!running || rand() % 2)
		return 0;
	size_t i = rand() % running;
	pid_t pid = pretended[i].pid;

	for (int fd = 0; fd < 3; fd++)
		close(pretended[i].stdio[fd]);
	pretended[i] = pretended[--running];
	*status = rand() % 2 ? SIGKILL : rand() % 256 << 8;
	*usage = (struct rusage){0};
	return pid;
}

static void let_processes_act(void)
{
	static char bytes[1 << 16];

	if (!running)
		return;
	int *stdio = pretended[rand() % running].stdio, fd = rand() % 3;
	size_t size = rand() % sizeof bytes >> rand() % 12;

	if (fd)
		write(stdio[fd], bytes, size);
	else
		read(stdio[fd], bytes, size);
	if (rand() % 16 == 0)
		raise(SIGCHLD);
}

static void turn(void)
{
	let_processes_act();
	commands_tidy();
	commands_enforce_backstops();
	loop_turn(0);
	waiters_answer();
}

/* The body has an allocation of its own, so that reading one byte too far is caught. */
static void deliver_request(struct header header, char *body)
{
	dispatch(header.kind, &(struct request){.serial = header.serial, .next = body, .end = body + header.size});
	turn();
	if (buffer_size(&replies))
		fwrite(buffer_front(&replies), 1, buffer_size(&replies), stdout);
	buffer_consume(&replies, buffer_size(&replies));
}

static void deliver_stream(const char *data, size_t size)
{
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);

	if (connect(fd, (const struct sockaddr *)&address, sizeof address) < 0)
		fatal("cannot connect");
	for (ssize_t sent; size; data += sent, size -= sent) {
		size_t slice = rand() % 2 ? size : 1 + rand() % size;

		sent = send(fd, data, slice < 8192 ? slice : 8192, MSG_NOSIGNAL);
		turn();
		turn();
		connection_flush();
		if (sent < 0)
			break;
	}
	close(fd);
	while (host >= 0)
		turn();
}

int main(void)
{
	int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
	struct header header;

	if (access("/confined", F_OK) < 0)
		fatal("this writes files wherever its input says; run it through its test");
	if (bind(listener, (const struct sockaddr *)&address, sizeof address) < 0 || listen(listener, 1) < 0)
		fatal("cannot listen");
	loop_init();
	processes_init();
	commands_init();
	connection_listen(listener);
	while (fread(&header, sizeof header, 1, stdin)) {
		char *body = malloc(header.size);

		if (fread(body, 1, header.size, stdin) != header.size)
			fatal("the input ends inside a record");
		if (header.kind == STREAM)
			deliver_stream(body, header.size);
		else
			deliver_request(header, body);
		free(body);
	}
	commands_release_all();
	files_close_all();
	streams_close_all();
	return 0;
}
