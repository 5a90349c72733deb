/* The wire format. docs/guest-agent.md describes it; sandboxd/guestlink/wire.py is its twin. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "buffer.h"

#define WIRE_MAGIC 0x44584253 /* "SBXD" */
#define WIRE_VERSION 1
#define MAX_REQUEST (4 << 20)
#define MAX_COMMAND_ID 64
#define PIECE (128 << 10) /* of one file or one output stream, in one reply */

struct header {
	uint32_t size, kind;
	uint64_t serial;
};

enum kind {
	HELLO = 1, PING, PREPARE, QUIESCE, CANCEL,
	START, WAIT, READ, STDIN, SIGNAL, KILL, RELEASE,
	FILE_WRITE, FILE_OPEN, FILE_READ, FILE_CLOSE,
	START_WITH, RESIZE, DESCRIBE, START_WITH_STACK, MOUNT,
	CONNECT = 24, SEND, RECEIVE, CLOSE, TOOL,
	REPLY_OK = 128, REPLY_REFUSED,
};

enum refusal {
	ACCEPTED, MALFORMED, CANCELLED, NO_COMMAND, NO_USER, NO_GROUP, CANNOT_BECOME, BAD_CWD,
	FILE_FAILED, NOT_REGULAR, PREPARE_FAILED, TOO_MUCH_MEMORY, MOUNT_FAILED,
	STREAM_FAILED = 15,
};

/* A refusal with its errno. All zeroes is success. */
struct verdict {
	uint32_t refusal, error;
};

/* A request being parsed. Taking more than is there gives zeroes and sets `malformed`. */
struct request {
	uint64_t serial;
	bool repeated; /* an earlier connection delivered it already */
	bool malformed;
	char *next, *end;
};

uint32_t take_u32(struct request *r);
uint64_t take_u64(struct request *r);
char *take_string(struct request *r);
char *take_rest(struct request *r, size_t *size);
/* Answers a malformed request, and says whether it was one. */
bool refuse_malformed(const struct request *r);

/* Replies that the connection has yet to send. */
extern struct buffer replies;

/* Append the body to `replies` between these two. */
void reply_begin(uint64_t serial);
void reply_end(void);
void reply_verdict(uint64_t serial, struct verdict verdict);

static inline void reply_ok(uint64_t serial)
{
	reply_verdict(serial, (struct verdict){0});
}
