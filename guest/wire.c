#include "wire.h"

#include <string.h>

struct buffer replies;

static size_t open_reply; /* counted from the front, because the buffer may move */

static void take(struct request *r, void *value, size_t size)
{
	if ((size_t)(r->end - r->next) < size) {
		r->malformed = true;
		return;
	}
	memcpy(value, r->next, size);
	r->next += size;
}

uint32_t take_u32(struct request *r)
{
	uint32_t value = 0;

	take(r, &value, sizeof value);
	return value;
}

uint64_t take_u64(struct request *r)
{
	uint64_t value = 0;

	take(r, &value, sizeof value);
	return value;
}

char *take_string(struct request *r)
{
	char *string = r->next, *nul = memchr(string, 0, r->end - string);

	if (!nul) {
		r->malformed = true;
		return "";
	}
	r->next = nul + 1;
	return string;
}

char *take_rest(struct request *r, size_t *size)
{
	*size = r->end - r->next;
	r->next = r->end;
	return r->end - *size;
}

bool refuse_malformed(const struct request *r)
{
	if (r->malformed)
		reply_verdict(r->serial, (struct verdict){MALFORMED, 0});
	return r->malformed;
}

void reply_begin(uint64_t serial)
{
	struct header header = {0, REPLY_OK, serial};

	open_reply = buffer_size(&replies);
	buffer_append(&replies, &header, sizeof header);
}

void reply_end(void)
{
	uint32_t size = buffer_size(&replies) - open_reply - sizeof(struct header);

	memcpy(buffer_front(&replies) + open_reply, &size, sizeof size);
}

void reply_verdict(uint64_t serial, struct verdict verdict)
{
	struct header header = {0, REPLY_OK, serial};

	if (verdict.refusal)
		header = (struct header){sizeof verdict, REPLY_REFUSED, serial};
	buffer_append(&replies, &header, sizeof header);
	buffer_append(&replies, &verdict, header.size);
}
