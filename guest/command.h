/* Commands, from start to release. They belong to the agent, and outlive connections. */
#pragma once
#include <sys/types.h>

#include "hold.h"
#include "input.h"
#include "output.h"
#include "wire.h"

struct command {
	struct command *next;
	char id[MAX_COMMAND_ID + 1];
	struct verdict verdict; /* why it never started; kept for a repeated request */
	pid_t pid; /* the leader; 0 once it has exited */
	pid_t first_pid; /* the leader, for good */
	bool released, killed, oom_killed;
	bool just_exited;
	bool lingers; /* its output stays open for a while after its exit */
	uint32_t exit_code, signal;
	uint64_t started_ns, backstop_ns, wall_ns, cpu_us;
	uint64_t peak_kib, borrowed_kib; /* its own, or 0 if unknown; the agent's at its start */
	struct cgroup *cgroup;
	uint64_t mark, memory_limit;
	struct hold hold; /* kept only for a command with a backstop, which is one with a time-out */
	struct input in;
	struct output out[2];
};

void commands_init(void);
void commands_release_all(void);
/* Kills a process, and has its command say that it ran out of memory. */
void commands_kill_for_memory(pid_t pid);
/* The newest command. The others follow it through `next`. */
const struct command *commands_first(void);
/* Housekeeping that no reply waits for. */
void commands_tidy(void);
/* Kills what is past its backstop, and ends lingering. Returns the milliseconds until either is due, or -1. */
int commands_enforce_backstops(void);

void handle_start(struct request *r);
void handle_start_with(struct request *r);
void handle_start_with_stack(struct request *r);
void handle_resize(struct request *r);
void handle_describe(struct request *r);
void handle_wait(struct request *r);
void handle_read(struct request *r);
void handle_stdin(struct request *r);
void handle_signal(struct request *r);
void handle_kill(struct request *r);
void handle_release(struct request *r);
