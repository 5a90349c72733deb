/* Requests whose answer depends on a command. They end with their connection. */
#pragma once
#include "command.h"

enum wait_for { FOR_EXIT, FOR_OUTPUT, FOR_STDIN };

void waiters_add(uint64_t serial, struct command *c, enum wait_for what, uint64_t stdout_offset,
		 uint64_t stderr_offset);
/* Answers those that can be answered. */
void waiters_answer(void);
/* Answers those of a command that is being released. */
void waiters_refuse(const struct command *c);
void waiters_forget(void);
void handle_cancel(struct request *r);
