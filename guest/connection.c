#include "connection.h"

#include <errno.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

#include "command.h"
#include "drives.h"
#include "files.h"
#include "loop.h"
#include "prepare.h"
#include "streams.h"
#include "waiters.h"
#include "wire.h"

#define READ_SIZE (64 << 10)
/* Newer kernels, late 6.12 among them, scatter a vsock packet of 32 KiB or more over several buffers.
 * Firecracker before 1.14 repeats some of those when the host's socket is full. */
#define SEND_SIZE (28 << 10)

static int host = -1;
static bool greeted;
static struct buffer requests;
/* One link on the host numbers its requests in rising order, across all its connections. */
static uint64_t link_id, highest_serial;

static void disconnect(void)
{
	loop_close(&host);
	greeted = false;
	buffer_consume(&requests, buffer_size(&requests));
	buffer_consume(&replies, buffer_size(&replies));
	waiters_forget();
	streams_forget_requests();
}

static bool greet(struct request *r)
{
	static const uint32_t greeting[] = {WIRE_MAGIC, WIRE_VERSION};
	uint32_t magic = take_u32(r);

	take_u32(r); /* the host's version: it is the host that adapts to old agents */
	uint64_t id = take_u64(r);

	if (r->malformed || magic != WIRE_MAGIC)
		return false;
	if (id != link_id) {
		link_id = id;
		highest_serial = 0;
		files_close_all();
		streams_close_all();
	}
	reply_begin(r->serial);
	buffer_append(&replies, greeting, sizeof greeting);
	reply_end();
	return true;
}

static void handle_ping(struct request *r)
{
	reply_ok(r->serial);
}

static void handle_quiesce(struct request *r)
{
	if (!r->repeated) {
		commands_release_all();
		files_close_all();
		streams_close_all();
		commands_tidy();
		prepare_for_snapshot();
	}
	reply_ok(r->serial);
}

static void dispatch(uint32_t kind, struct request *r)
{
	static void (*const handlers[])(struct request *) = {
		[PING] = handle_ping,
		[PREPARE] = handle_prepare,
		[QUIESCE] = handle_quiesce,
		[CANCEL] = handle_cancel,
		[START] = handle_start,
		[WAIT] = handle_wait,
		[READ] = handle_read,
		[STDIN] = handle_stdin,
		[SIGNAL] = handle_signal,
		[KILL] = handle_kill,
		[RELEASE] = handle_release,
		[FILE_WRITE] = handle_file_write,
		[FILE_OPEN] = handle_file_open,
		[FILE_READ] = handle_file_read,
		[FILE_CLOSE] = handle_file_close,
		[START_WITH] = handle_start_with,
		[RESIZE] = handle_resize,
		[DESCRIBE] = handle_describe,
		[START_WITH_STACK] = handle_start_with_stack,
		[MOUNT] = handle_mount,
		[CONNECT] = handle_connect,
		[SEND] = handle_send,
		[RECEIVE] = handle_receive,
		[CLOSE] = handle_close,
		[TOOL] = handle_tool,
	};

	r->repeated = r->serial <= highest_serial;
	if (!r->repeated)
		highest_serial = r->serial;
	if (kind < sizeof handlers / sizeof *handlers && handlers[kind])
		handlers[kind](r);
	else
		reply_verdict(r->serial, (struct verdict){MALFORMED, ENOSYS});
}

/* Handles every whole frame. Returns false if the stream makes no sense. */
static bool handle_frames(void)
{
	struct header header;

	while (buffer_size(&requests) >= sizeof header) {
		memcpy(&header, buffer_front(&requests), sizeof header);
		if (header.size > MAX_REQUEST)
			return false;
		if (buffer_size(&requests) < sizeof header + header.size)
			break;
		char *body = buffer_front(&requests) + sizeof header;
		struct request r = {.serial = header.serial, .next = body, .end = body + header.size};

		if (greeted)
			dispatch(header.kind, &r);
		else if (!(greeted = header.kind == HELLO && greet(&r)))
			return false;
		buffer_consume(&requests, sizeof header + header.size);
	}
	return true;
}

static void on_host(int fd, uint32_t events, void *context)
{
	(void)context;
	if (events == EPOLLOUT)
		return;
	char *room = buffer_reserve(&requests, READ_SIZE);
	ssize_t got = read(fd, room, requests.capacity - requests.end);

	if (got < 0 && errno == EAGAIN)
		return;
	if (got > 0)
		requests.end += got;
	if (got <= 0 || !handle_frames())
		disconnect();
}

static void on_listener(int fd, uint32_t events, void *context)
{
	(void)events, (void)context;
	int accepted = accept4(fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

	if (accepted < 0)
		return;
	/* The host dials only after giving up on the old connection, so what is left in that is stale. */
	disconnect();
	host = accepted;
	loop_watch(host, EPOLLIN, on_host, NULL);
}

void connection_listen(int listener)
{
	loop_watch(listener, EPOLLIN, on_listener, NULL);
}

void connection_flush(void)
{
	if (!buffer_size(&replies))
		return;
	while (buffer_size(&replies)) {
		ssize_t sent = send(host, buffer_front(&replies), MIN(buffer_size(&replies), SEND_SIZE), MSG_NOSIGNAL);

		if (sent < 0 && errno != EAGAIN) {
			disconnect();
			return;
		}
		if (sent <= 0)
			break;
		buffer_consume(&replies, sent);
	}
	loop_watch(host, buffer_size(&replies) ? EPOLLIN | EPOLLOUT : EPOLLIN, on_host, NULL);
}
