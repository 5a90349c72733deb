/*
 * Stands in for Firecracker and its guest, so that all else in a cycle runs at native speed.
 * It agrees to every request of the API, holds the tap, and reports each command as done without running it.
 */
#include <fcntl.h>
#include <net/if.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "../../guest/wire.h"

#define TUNSETIFF 0x400454ca
#define TAP_FLAGS 0x5002
#define COMPLETE 1

struct __attribute__((packed)) progress {
	uint32_t flags, code, signal;
	uint64_t wall_ns, cpu_us, stdout_offset, stderr_offset;
	uint32_t stdout_size, stderr_size;
};

static void must(bool done, const char *what)
{
	if (!done) {
		perror(what);
		exit(1);
	}
}

static int listen_on(const char *path)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);

	strcpy(address.sun_path, path);
	must(!bind(fd, (struct sockaddr *)&address, sizeof address) && !listen(fd, 8), path);
	return fd;
}

static bool receive(int fd, void *data, size_t size)
{
	return !size || recv(fd, data, size, MSG_WAITALL) == (ssize_t)size;
}

static void answer(int fd, uint64_t serial, const void *body, uint32_t size)
{
	struct {
		struct header header;
		char body[sizeof(struct progress)];
	} reply = {.header = {size, REPLY_OK, serial}};

	memcpy(reply.body, body, size);
	send(fd, &reply, sizeof reply.header + size, MSG_NOSIGNAL);
}

static void serve_daemon(int fd)
{
	static const uint32_t greeting[] = {WIRE_MAGIC, WIRE_VERSION};
	static const struct progress success = {.flags = COMPLETE};
	static char body[MAX_REQUEST];
	struct header header;

	if (!receive(fd, body, strlen("CONNECT 1024\n")))
		return;
	send(fd, "OK 1\n", 5, MSG_NOSIGNAL);
	while (receive(fd, &header, sizeof header) && header.size <= MAX_REQUEST && receive(fd, body, header.size)) {
		if (header.kind == HELLO)
			answer(fd, header.serial, greeting, sizeof greeting);
		else if (header.kind == START || header.kind == WAIT)
			answer(fd, header.serial, &success, sizeof success);
		else if (header.kind != CANCEL && header.kind != RELEASE)
			answer(fd, header.serial, "", 0);
	}
}

static void *be_guest(void *listener)
{
	for (int fd; (fd = accept((intptr_t)listener, NULL, NULL)) >= 0; close(fd))
		serve_daemon(fd);
	return NULL;
}

static void start_guest(void)
{
	struct ifreq tap = {.ifr_name = "tap0", .ifr_flags = TAP_FLAGS};
	pthread_t thread;

	must(!ioctl(open("/dev/net/tun", O_RDWR), TUNSETIFF, &tap), "tap0");
	/* A thread is born with its maker's name, and the jail has no /proc through which to name another. */
	pthread_setname_np(pthread_self(), "fc_vcpu 0");
	must(!pthread_create(&thread, NULL, be_guest, (void *)(intptr_t)listen_on("vsock.sock")), "a thread");
	pthread_setname_np(pthread_self(), "firecracker");
}

/* The disk is emptied, since its copy stands for a reflink, which a store in memory cannot make. */
static void save(void)
{
	must(write(creat("vmstate", 0600), "", 1) == 1 && write(creat("memory", 0600), "", 1) == 1, "the snapshot");
	must(!truncate("scratch.ext4", 0) && !truncate("scratch.ext4", 1 << 20), "the disk");
}

int main(int argc, char **argv)
{
	static const char done[] = "HTTP/1.1 204 \r\n\r\n";
	char request[4096];

	if (argc == 2 && !strcmp(argv[1], "--version"))
		return puts("Firecracker v1.12.1") < 0;
	for (int api = listen_on("api.sock"), fd; (fd = accept(api, NULL, NULL)) >= 0; close(fd)) {
		ssize_t size = read(fd, request, sizeof request - 1);

		request[size < 0 ? 0 : size] = 0;
		if (strstr(request, "/snapshot/load") || strstr(request, "InstanceStart"))
			start_guest();
		else if (strstr(request, "/snapshot/create"))
			save();
		send(fd, done, strlen(done), MSG_NOSIGNAL);
	}
	return 1;
}
