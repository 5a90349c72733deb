#include "fatal.h"

#include <errno.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/reboot.h>
#include <termios.h>
#include <unistd.h>

static bool resets;

void fatal_resets_machine(void)
{
	resets = true;
}

void fatal_only_exits(void)
{
	resets = false;
}

void fatal(const char *format, ...)
{
	const char *cause = strerror(errno);
	char what[512];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(what, sizeof what, format, arguments);
	va_end(arguments);
	dprintf(STDERR_FILENO, "sandboxd-agent: %s: %s\n", what, cause);
	/* If init exited, the kernel's panic would bury that line. */
	if (resets) {
		tcdrain(STDERR_FILENO);
		reboot(RB_AUTOBOOT);
	}
	_exit(1);
}

void *must_realloc(void *old, size_t size)
{
	void *memory = realloc(old, size);

	if (!memory)
		fatal("cannot allocate %zu bytes", size);
	return memory;
}
