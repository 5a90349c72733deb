/* How long a command has waited for the host: to send more of its stdin, or to read its lossless output. */
#pragma once
#include <stdint.h>

struct command;

struct hold {
	uint64_t since_ns; /* zero while the host owes the command nothing */
	uint64_t total_ns, longest_ns;
};

/* Starts the clock if it is now the host's turn. */
void hold_start(struct command *c, uint64_t now_ns);
/* The figures as they would be if the host acted now. */
struct hold hold_until(const struct command *c, uint64_t now_ns);
