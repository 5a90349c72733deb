/*
 * The agent keeps none of a stream's bytes. What the host has not confirmed stays in the socket, and what
 * the socket has no room for, the host sends again. So a request may be repeated, and costs no memory.
 */
#include "streams.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

#include "fatal.h"
#include "loop.h"
#include "mark.h"
#include "spawn.h"

/* While this much waits for the host, pieces are small, so that many streams do not hold up commands. */
#define CROWDED (2 * PIECE)
#define SMALL_PIECE 4096
#define MAX_ARGUMENTS 1024

struct stream {
	struct stream *next;
	uint64_t handle;
	int fd, error;
	uint16_t port;
	bool connecting, tried_ipv6;
	uint64_t sent, received;
	uint64_t sender, receiver; /* the serials of the requests that wait, or zero; a connect counts as a sender */
};

static struct stream *streams;

static void on_socket(int fd, uint32_t events, void *context);

static struct stream **find(uint64_t handle)
{
	struct stream **link = &streams;

	while (*link && (*link)->handle != handle)
		link = &(*link)->next;
	return link;
}

/* Answers the request itself if there is no such stream to act on. */
static struct stream *find_or_refuse(struct request *r, uint64_t handle)
{
	struct stream *s = *find(handle);

	if (refuse_malformed(r))
		return NULL;
	if (s && !s->connecting && !s->error)
		return s;
	reply_verdict(r->serial, (struct verdict){STREAM_FAILED, s && s->error ? s->error : EBADF});
	return NULL;
}

static void watch(struct stream *s)
{
	if (s->fd >= 0)
		loop_watch(s->fd, (s->sender ? EPOLLOUT : 0) | (s->receiver ? EPOLLIN : 0), on_socket, s);
}

static void refuse(uint64_t *waiting, int error)
{
	if (*waiting)
		reply_verdict(*waiting, (struct verdict){STREAM_FAILED, error});
	*waiting = 0;
}

static struct stream *create(uint64_t handle)
{
	struct stream *s = must_realloc(NULL, sizeof *s);

	*s = (struct stream){.next = streams, .handle = handle, .fd = -1};
	return streams = s;
}

static void destroy(struct stream **link)
{
	struct stream *s = *link;

	refuse(&s->sender, EBADF);
	refuse(&s->receiver, EBADF);
	loop_close(&s->fd);
	*link = s->next;
	free(s);
}

/* Returns an errno. Zero means that the socket will become writable, connected or not. */
static int dial(struct stream *s, const void *address, socklen_t size)
{
	loop_close(&s->fd);
	s->fd = socket(((const struct sockaddr *)address)->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (s->fd < 0)
		return errno;
	setsockopt(s->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
	return connect(s->fd, address, size) < 0 && errno != EINPROGRESS ? errno : 0;
}

/* Servers that listen on "localhost" may have taken ::1 alone. */
static void settle_connect(struct stream *s, int error)
{
	struct sockaddr_in6 v6 = {AF_INET6, htons(s->port), 0, IN6ADDR_LOOPBACK_INIT, 0};

	if (error == ECONNREFUSED && !s->tried_ipv6) {
		s->tried_ipv6 = true;
		if (!dial(s, &v6, sizeof v6))
			return;
	}
	s->connecting = false;
	if ((s->error = error))
		loop_close(&s->fd);
}

static void answer_sender(struct stream *s)
{
	if (s->connecting || !s->sender)
		return;
	if (s->error) {
		refuse(&s->sender, s->error);
		return;
	}
	reply_begin(s->sender);
	buffer_append(&replies, &s->sent, sizeof s->sent);
	reply_end();
	s->sender = 0;
}

static void answer_receiver(struct stream *s)
{
	size_t before = buffer_size(&replies), most = before < CROWDED ? PIECE : SMALL_PIECE;

	if (!s->receiver)
		return;
	reply_begin(s->receiver);
	ssize_t size = recv(s->fd, buffer_reserve(&replies, most), most, MSG_PEEK);

	if (size >= 0) {
		replies.end += size;
		reply_end();
		s->receiver = 0;
		return;
	}
	replies.end = replies.start + before;
	/* The socket tells of a reset only once, and then looks as if it had ended in order. */
	if (errno != EAGAIN)
		refuse(&s->receiver, s->error = errno);
}

static void on_socket(int fd, uint32_t events, void *context)
{
	struct stream *s = context;
	int error = 0;

	if (s->connecting) {
		getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
		settle_connect(s, error);
	}
	if (events != EPOLLIN)
		answer_sender(s);
	answer_receiver(s);
	watch(s);
}

void handle_connect(struct request *r)
{
	uint64_t handle = take_u64(r);
	uint16_t port = take_u32(r);
	struct sockaddr_in v4 = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
	struct stream *s = *find(handle);

	if (refuse_malformed(r))
		return;
	if (!s) {
		s = create(handle);
		s->port = port;
		s->connecting = true;
		int error = dial(s, &v4, sizeof v4);

		if (error)
			settle_connect(s, error);
	}
	s->sender = r->serial;
	answer_sender(s);
	watch(s);
}

/* Returns an errno. A tool is no command: it ends by itself, or when its stream does. */
static int start_tool(struct stream *s, char **argv)
{
	char *env[SPAWN_EXTRA_ENV + 1] = {0};
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
		return errno;
	struct spawn tool = {.argv = argv, .env = env, .cwd = "/", .stdio = {ends[1], ends[1], ends[1]}, .cgroup = -1,
			     .mark = mark_new()};
	int error = spawn(&tool) < 0 ? errno : 0;

	close(ends[1]);
	fcntl(s->fd = ends[0], F_SETFL, O_NONBLOCK);
	return error;
}

void handle_tool(struct request *r)
{
	uint64_t handle = take_u64(r);
	char *argv[MAX_ARGUMENTS + 2] = {"/proc/self/exe"};
	struct stream *s = *find(handle);

	for (int i = 1; i <= MAX_ARGUMENTS && r->next < r->end; i++)
		argv[i] = take_string(r);
	r->malformed |= r->next < r->end;
	if (refuse_malformed(r))
		return;
	if (!s) {
		s = create(handle);
		s->error = start_tool(s, argv);
	}
	s->sender = r->serial;
	answer_sender(s);
}

void handle_send(struct request *r)
{
	uint64_t handle = take_u64(r), offset = take_u64(r);
	size_t size;
	const char *data = take_rest(r, &size);
	struct stream *s = find_or_refuse(r, handle);

	if (!s)
		return;
	s->sender = r->serial;
	if (!size) {
		shutdown(s->fd, SHUT_WR);
	} else if (offset == s->sent) {
		ssize_t sent = send(s->fd, data, size, MSG_NOSIGNAL);

		if (sent < 0 && errno != EAGAIN)
			refuse(&s->sender, errno);
		s->sent += MAX(sent, 0);
	}
	/* After a part, the answer waits until there is room for more. */
	if (s->sent - offset >= size)
		answer_sender(s);
	watch(s);
}

void handle_receive(struct request *r)
{
	static char confirmed[PIECE / 4];
	uint64_t handle = take_u64(r), offset = take_u64(r);
	struct stream *s = find_or_refuse(r, handle);

	if (!s)
		return;
	for (ssize_t size; s->received < offset; s->received += size)
		if ((size = recv(s->fd, confirmed, MIN(offset - s->received, sizeof confirmed), MSG_TRUNC)) <= 0)
			break;
	s->receiver = r->serial;
	answer_receiver(s);
	watch(s);
}

void handle_close(struct request *r)
{
	struct stream **link = find(take_u64(r));

	if (*link)
		destroy(link);
	reply_ok(r->serial);
}

void streams_forget_requests(void)
{
	for (struct stream *s = streams; s; s = s->next) {
		s->sender = s->receiver = 0;
		watch(s);
	}
}

void streams_close_all(void)
{
	while (streams)
		destroy(&streams);
}
