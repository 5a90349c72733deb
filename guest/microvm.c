#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cgroup.h"
#include "drives.h"
#include "fatal.h"
#include "fs.h"
#include "machine.h"
#include "processes.h"
#include "thrash.h"

#define PORT 1024
#define KERNEL_FS (MS_NOSUID | MS_NODEV | MS_NOEXEC)

/* musl has no kernel headers. */
struct vsock_address {
	uint16_t family, reserved;
	uint32_t port, cid, zero;
};

static int is_module(const struct dirent *entry)
{
	return entry->d_name[0] != '.';
}

static void load_modules(void)
{
	struct dirent **modules;

	/* A kernel with its drivers built in needs none. */
	if (chdir("/modules") < 0)
		return;
	int count = scandir(".", &modules, is_module, alphasort);

	if (count < 0)
		fatal("cannot list /modules");
	for (int i = 0; i < count; i++) {
		const char *name = modules[i]->d_name;
		int fd = open(name, O_RDONLY | O_CLOEXEC);

		if (fd < 0 || (syscall(SYS_finit_module, fd, "", 0) < 0 && errno != EEXIST))
			fatal("cannot load the kernel module %s", name);
		close(fd);
		unlink(name);
		free(modules[i]);
	}
	free(modules);
	if (chdir("/") < 0)
		fatal("cannot leave /modules");
}

static void mount_kernel_file_systems(void)
{
	static const char *const links[][2] = {
		{"/proc/kcore", "/dev/core"},
		{"/proc/self/fd", "/dev/fd"},
		{"/proc/self/fd/0", "/dev/stdin"},
		{"/proc/self/fd/1", "/dev/stdout"},
		{"/proc/self/fd/2", "/dev/stderr"},
	};

	must_mount("devtmpfs", "/dev", "devtmpfs", MS_NOSUID, "mode=0755");
	must_mount("proc", "/proc", "proc", KERNEL_FS, NULL);
	must_mount("sysfs", "/sys", "sysfs", KERNEL_FS, NULL);
	must_mount("cgroup2", "/sys/fs/cgroup", "cgroup2", KERNEL_FS, NULL);
	must_mount("devpts", "/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "gid=5,mode=0620,ptmxmode=0666");
	must_mount("tmpfs", "/dev/shm", "tmpfs", MS_NOSUID | MS_NODEV, "mode=1777");
	must_mount("mqueue", "/dev/mqueue", "mqueue", KERNEL_FS, NULL);
	for (size_t i = 0; i < sizeof links / sizeof *links; i++)
		if (symlink(links[i][0], links[i][1]) < 0)
			fatal("cannot make %s", links[i][1]);
}

/* Linux sizes these by its memory, of which a container sees the whole host's. Cgroups are the limit here. */
static void tune_kernel(void)
{
	static const char *const settings[][2] = {
		{"/proc/sys/vm/overcommit_memory", "1"},
		{"/proc/sys/fs/file-max", "9223372036854775807"},
		{"/proc/sys/fs/inotify/max_user_watches", "65536"},
		/* A report on the serial console takes longer than the kill itself. */
		{"/proc/sys/vm/oom_dump_tasks", "0"},
	};
	static const struct rlimit none = {RLIM_INFINITY, RLIM_INFINITY};
	const char *threads = "/proc/sys/kernel/threads-max";
	char text[24];
	int fd = open(threads, O_RDONLY | O_CLOEXEC);

	for (size_t i = 0; i < sizeof settings / sizeof *settings; i++)
		write_text(AT_FDCWD, settings[i][0], settings[i][1]);
	/* A command may have half of them, which is then one for each 128 KiB of memory. */
	read_start(fd, text, sizeof text);
	close(fd);
	snprintf(text, sizeof text, "%lu", 2 * number_after(text, ""));
	write_text(AT_FDCWD, threads, text);
	setrlimit(RLIMIT_NPROC, &none);
	setrlimit(RLIMIT_SIGPENDING, &none);
}

int boot_microvm(void)
{
	struct vsock_address address = {.family = AF_VSOCK, .port = PORT, .cid = UINT32_MAX};

	fatal_resets_machine();
	load_modules();
	unlink("/init");
	mount_kernel_file_systems();
	drives_init();
	tune_kernel();
	cgroups_init();
	processes_init();
	thrash_init();
	int listener = socket(AF_VSOCK, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	if (listener < 0 || bind(listener, (struct sockaddr *)&address, sizeof address) < 0 ||
	    listen(listener, SOMAXCONN) < 0)
		fatal("cannot listen on vsock port %d", PORT);
	return listener;
}
