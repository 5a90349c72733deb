/* The sanitizers need glibc, which lacked this part of musl until 2.38. */
#include <stdio.h>
#include <string.h>

#if !__GLIBC_PREREQ(2, 38)
static inline size_t strlcpy(char *to, const char *from, size_t capacity)
{
	size_t size = strlen(from), kept = size < capacity ? size : capacity - 1;

	memcpy(to, from, kept);
	to[kept] = 0;
	return size;
}
#endif
