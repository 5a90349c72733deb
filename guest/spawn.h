/* Turns a description of a command into a process. */
#pragma once
#include "user.h"

enum { EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

struct spawn {
	char **argv;
	char **env; /* with room for SPAWN_EXTRA_ENV more */
	const char *cwd;
	struct user user;
	int stdio[3];
	bool terminal; /* stdio is one, and becomes its controlling terminal */
	bool lend_overlay; /* see overlay.h */
	int cgroup; /* a directory, or -1 to use `mark` */
	uint64_t mark;
	uint64_t stack_limit; /* zero is the agent's own */
	struct verdict verdict; /* set if the caller named a user or a directory that never was */
};

#define SPAWN_EXTRA_ENV 6

/* Returns once the child has run its program or given up: its pid, or -1 with errno set. */
pid_t spawn(struct spawn *s);
