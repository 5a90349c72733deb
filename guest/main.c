/* sandboxd's guest agent: PID 1 of every sandbox. See docs/guest-agent.md. */
#include <fcntl.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "budget.h"
#include "command.h"
#include "connection.h"
#include "fatal.h"
#include "fs.h"
#include "loop.h"
#include "machine.h"
#include "prepare.h"
#include "processes.h"
#include "root.h"
#include "spawner.h"
#include "tools.h"
#include "waiters.h"

/* Docker's. */
#define OPEN_FILES (1 << 20)
#define STACK_BYTES (8 << 20)

static void set_up_network(void)
{
	struct ifreq request = {.ifr_name = "lo", .ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING};
	int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	if (fd < 0 || ioctl(fd, SIOCSIFFLAGS, &request) < 0)
		fatal("cannot bring up lo");
	close(fd);
	/* As under Docker, any user may listen on a low port, and ping. Bubblewrap has fewer groups. */
	write_text(AT_FDCWD, "/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
	if (!write_text(AT_FDCWD, "/proc/sys/net/ipv4/ping_group_range", "0 2147483647") &&
	    !write_text(AT_FDCWD, "/proc/sys/net/ipv4/ping_group_range", "0 65535"))
		write_text(AT_FDCWD, "/proc/sys/net/ipv4/ping_group_range", "0 0");
}

static void set_limits(void)
{
	struct rlimit limit = {OPEN_FILES, OPEN_FILES};

	if (setrlimit(RLIMIT_NOFILE, &limit) < 0 && getrlimit(RLIMIT_NOFILE, &limit) == 0) {
		limit.rlim_cur = limit.rlim_max;
		setrlimit(RLIMIT_NOFILE, &limit);
	}
	/* In a container, commands would inherit the daemon's. */
	if (getrlimit(RLIMIT_STACK, &limit) == 0) {
		limit.rlim_cur = MIN(STACK_BYTES, limit.rlim_max);
		setrlimit(RLIMIT_STACK, &limit);
	}
}

/* In a container, commands would inherit what the daemon's parent ignored. libc refuses some numbers. */
static void reset_signals(void)
{
	static const uint64_t default_action[4];

	for (int number = 1; number <= 64; number++)
		syscall(SYS_rt_sigaction, number, default_action, NULL, sizeof(uint64_t));
}

static int start_container(char **arguments, int count)
{
	uint64_t disk = atoll(arguments[0]), first_id = atoll(arguments[1]), memory = atoll(arguments[2]);
	int listener = enter_container(disk, memory, first_id, MIN(atoi(arguments[4]), MOST_LAYERS));

	root_complete(arguments + 5, count - 5);
	processes_init();
	budget_init(memory, atoll(arguments[3]));
	return listener;
}

int main(int argc, char **argv)
{
	bool container = argc >= 7 && !strcmp(argv[1], "--container");

	/* On the host it stands in for Firecracker, which the jailer would copy for every sandbox. See jail.py. */
	if (argc && !strcmp(argv[0], "/firecracker")) {
		execv("/run/firecracker", argv);
		perror("cannot start /run/firecracker");
		return 127;
	}
	/* The number is the protocol's: a launcher outlives upgrades. */
	if (argc == 2 && !strcmp(argv[1], "--spawner-1"))
		return serve_spawns();
	if (getpid() != 1)
		run_tool(argc, argv);
	/* The kernel passes init the boot arguments that it does not know, so those are no error. */
	if (getpid() != 1 || (!container && strcmp(argv[0], "/init"))) {
		fputs("sandboxd-agent runs as PID 1: as /init of a microVM, or with\n"
		      "--container DISK_BYTES FIRST_ID MEMORY_BYTES PROCESSES LAYERS [FOLDER...]\n", stderr);
		return 2;
	}
	umask(022);
	reset_signals();
	set_limits();
	loop_init();
	int listener = container ? start_container(argv + 2, argc - 2) : boot_microvm();

	set_up_network();
	prepare_init(!container);
	commands_init();
	connection_listen(listener);
	/* From here on the host takes a reboot for the workload's doing, and so for a result. */
	fatal_only_exits();
	for (;;) {
		commands_tidy();
		loop_turn(commands_enforce_backstops());
		waiters_answer();
		connection_flush();
	}
}
