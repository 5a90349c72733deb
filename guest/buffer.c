#include "buffer.h"

#include <stdlib.h>
#include <string.h>

#include "fatal.h"

char *buffer_reserve(struct buffer *b, size_t size)
{
	if (b->capacity - b->end < size && b->start) {
		memmove(b->data, buffer_front(b), buffer_size(b));
		b->end -= b->start;
		b->start = 0;
	}
	if (b->capacity - b->end < size) {
		b->capacity = 2 * b->end + size;
		b->data = must_realloc(b->data, b->capacity);
	}
	return b->data + b->end;
}

void buffer_append(struct buffer *b, const void *data, size_t size)
{
	if (!size)
		return;
	memcpy(buffer_reserve(b, size), data, size);
	b->end += size;
}

void buffer_consume(struct buffer *b, size_t size)
{
	b->start += size;
	/* Back to the front, whose pages are already faulted in. */
	if (b->start == b->end)
		b->start = b->end = 0;
}

void buffer_free(struct buffer *b)
{
	free(b->data);
	*b = (struct buffer){0};
}
