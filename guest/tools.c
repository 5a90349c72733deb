/* What the host runs as the command /proc/self/exe, so that it needs no program of the image. */
#include "tools.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <net/route.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "archives.h"
#include "changes.h"
#include "drives.h"
#include "entries.h"
#include "fatal.h"
#include "fs.h"
#include "usage.h"
#include "processes.h"

/* sandboxd/host/net/firewall.py has these too. */
#define ADDRESS "169.254.0.2"
#define GATEWAY "169.254.0.1"
#define NETMASK "255.255.255.252"
#define HALF_OPEN_SECONDS 60

static void put_address(struct sockaddr *target, const char *text)
{
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(text)};

	memcpy(target, &address, sizeof address);
}

static void set_network(bool up)
{
	struct ifreq link = {.ifr_name = "eth0", .ifr_flags = up ? IFF_UP : 0};
	struct rtentry route = {.rt_flags = RTF_UP | RTF_GATEWAY};
	int fd = socket(AF_INET, SOCK_DGRAM, 0);

	/* Only IPv4 is forwarded, and IPv6's chatter would keep an idle guest awake. */
	write_text(AT_FDCWD, "/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");
	if (ioctl(fd, SIOCSIFFLAGS, &link) < 0)
		fatal("cannot switch eth0");
	if (!up)
		return;
	put_address(&link.ifr_addr, ADDRESS);
	if (ioctl(fd, SIOCSIFADDR, &link) < 0)
		fatal("cannot give eth0 its address");
	put_address(&link.ifr_netmask, NETMASK);
	put_address(&route.rt_dst, "0.0.0.0");
	put_address(&route.rt_genmask, "0.0.0.0");
	put_address(&route.rt_gateway, GATEWAY);
	if (ioctl(fd, SIOCSIFNETMASK, &link) < 0 || (ioctl(fd, SIOCADDRT, &route) < 0 && errno != EEXIST))
		fatal("cannot add the default route");
}

static void copy(int from, int to)
{
	static char data[1 << 16];

	for (ssize_t size; (size = read(from, data, sizeof data)) > 0 && write_all(to, data, size);)
		;
}

/* For the first release's client. Joins stdin and stdout to a local port, until the server has finished sending. */
static void bridge(uint16_t port)
{
	struct sockaddr_in v4 = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
	struct sockaddr_in6 v6 = {AF_INET6, htons(port), 0, IN6ADDR_LOOPBACK_INIT, 0};
	int server = socket(AF_INET, SOCK_STREAM, 0);

	if (connect(server, (struct sockaddr *)&v4, sizeof v4) < 0) {
		int error = errno;

		server = socket(AF_INET6, SOCK_STREAM, 0);
		if (connect(server, (struct sockaddr *)&v6, sizeof v6) < 0) {
			errno = error;
			fatal("cannot connect to port %u", port);
		}
	}
	pid_t sender = fork();

	if (sender < 0)
		fatal("cannot fork");
	if (!sender) {
		copy(STDIN_FILENO, server);
		shutdown(server, SHUT_WR);
		/* The client may be gone for good, and a server that ignores that would hold this for ever. */
		sleep(HALF_OPEN_SECONDS);
		shutdown(server, SHUT_RD);
		_exit(0);
	}
	copy(server, STDOUT_FILENO);
	kill(sender, SIGKILL);
}

static bool runs_agent(const char *program)
{
	struct stat ours, theirs;

	return stat("/proc/self/exe", &ours) == 0 && stat(program, &theirs) == 0 &&
	       ours.st_dev == theirs.st_dev && ours.st_ino == theirs.st_ino;
}

/* Spares the agent's other tools. All are stopped first, since a fork could outrun the walk. */
static void signal_all(int number)
{
	char program[32];

	processes_init();
	kill(-1, SIGSTOP);
	for (pid_t pid = processes_first(); pid; pid = processes_next()) {
		sprintf(program, "/proc/%d/exe", pid);
		kill(pid, runs_agent(program) ? SIGCONT : number);
	}
}

/* Keeps the sandbox's processes stopped until stdin ends. */
static void hold_all(void)
{
	signal_all(SIGSTOP);
	if (write_all(STDOUT_FILENO, "\n", 1))
		copy(STDIN_FILENO, STDOUT_FILENO);
	signal_all(SIGCONT);
}

void run_tool(int argc, char **argv)
{
	/* The same program is installed on the host, where some of these would do harm. */
	bool in_sandbox = argc && getppid() == 1 && !strcmp(argv[0], "/proc/self/exe");

	run_file_tool(argc, argv);
	if (argc == 3 && !strcmp(argv[1], "--network"))
		set_network(!strcmp(argv[2], "up"));
	else if (argc == 3 && !strcmp(argv[1], "--usage"))
		write_usage(atoll(argv[2]));
	else if (argc == 3 && !strcmp(argv[1], "--connect"))
		bridge(atoi(argv[2]));
	else if (argc == 2 && !strcmp(argv[1], "--changes"))
		write_changes();
	else if (argc == 4 && !strcmp(argv[1], "--pack"))
		pack(argv[2], argv[3]);
	else if (argc == 6 && !strcmp(argv[1], "--unpack"))
		unpack(argv[2], argv[3], atoi(argv[4]), atoi(argv[5]));
	else if (argc == 2 && !strcmp(argv[1], "--apply-layer") && in_sandbox)
		apply_layer();
	else if (argc == 2 && !strcmp(argv[1], "--hold") && in_sandbox)
		hold_all();
	else if (argc == 3 && !strcmp(argv[1], "--signal-all") && in_sandbox)
		signal_all(atoi(argv[2]));
	else if (argc == 2 && !strcmp(argv[1], "--rehearse"))
		drives_rehearse();
	else
		return;
	exit(0);
}
