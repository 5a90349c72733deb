/* Bubblewrap provides /lower/N (the image's layers), /link (a directory of the host), /dev and /proc. */
#include <fcntl.h>
#include <grp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fatal.h"
#include "fs.h"
#include "loop.h"
#include "machine.h"
#include "overlay.h"
#include "root.h"

#define ID_COUNT 65536
#define KEEP_CAPABILITIES (1 << 2) /* SECBIT_NO_SETUID_FIXUP */

static int listen_on_link(void)
{
	struct sockaddr_un address = {AF_UNIX, "/link/agent.sock"};
	int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	if (listener < 0 || bind(listener, (struct sockaddr *)&address, sizeof address) < 0 ||
	    listen(listener, SOMAXCONN) < 0)
		fatal("cannot listen on %s", address.sun_path);
	return listener;
}

static void mount_tmpfs(const char *target, uint64_t bytes)
{
	char options[80];

	/* Empty files take the host's memory too. */
	snprintf(options, sizeof options, "size=%lu,nr_inodes=%lu", bytes, bytes / 4096);
	must_mount("tmpfs", target, "tmpfs", MS_NOSUID | MS_NODEV, options);
}

static void mount_layers(uint64_t disk_bytes, uid_t first_id, unsigned layers)
{
	mount_tmpfs("/scratch", disk_bytes);
	const char *options = root_options(layers, first_id ? "redirect_dir=on" : "userxattr");

	if (chown("/scratch/upper", first_id, first_id) < 0)
		fatal("cannot give the writable layer to uid %u", first_id);
	must_mount("overlay", "/sandbox", "overlay", MS_NODEV, options);
	overlay_keep("/scratch/upper", "/sandbox");
}

/* Leaves /link behind, so that nothing in the sandbox can replace the socket that the daemon dials. */
static void switch_root(uint64_t memory_bytes)
{
	must_mount("/dev", "/sandbox/dev", NULL, MS_BIND | MS_REC, NULL);
	must_mount("/proc", "/sandbox/proc", NULL, MS_BIND | MS_REC, NULL);
	mount_tmpfs("/sandbox/dev/shm", memory_bytes / 2);
	if (chdir("/sandbox") < 0 || syscall(SYS_pivot_root, ".", ".") < 0 || umount2(".", MNT_DETACH) < 0 ||
	    chdir("/") < 0)
		fatal("cannot switch to the sandbox's root");
}

/* Only a process that stays outside a user namespace may map a range of ids into it. */
static _Noreturn void map_parent(int go, uid_t first_id)
{
	char map[48];

	if (read(go, map, 1) != 1)
		_exit(1);
	snprintf(map, sizeof map, "0 %u %u", first_id, ID_COUNT);
	if (!write_text(AT_FDCWD, "/proc/1/uid_map", map) || !write_text(AT_FDCWD, "/proc/1/gid_map", map))
		fatal("cannot map %d ids from %u", ID_COUNT, first_id);
	_exit(0);
}

static void give_up_host_root(uid_t first_id)
{
	int go[2], status;
	pid_t mapper;

	if (pipe(go) < 0 || (mapper = fork()) < 0)
		fatal("cannot start a process");
	if (!mapper) {
		close(go[1]);
		map_parent(go[0], first_id);
	}
	/* First, so that what the sandbox uses (inotify instances, say) is not charged to the host's root. */
	if (prctl(PR_SET_SECUREBITS, KEEP_CAPABILITIES) < 0 || setgroups(0, NULL) < 0 || setgid(first_id) < 0 ||
	    setuid(first_id) < 0)
		fatal("cannot become uid %u", first_id);
	/* The others are made now too, so that they belong to the new user namespace. */
	if (unshare(CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS) < 0)
		fatal("cannot make a user namespace");
	if (write(go[1], "", 1) != 1 || waitpid(mapper, &status, 0) < 0 || status)
		_exit(1);
	close(go[0]);
	close(go[1]);
	/* Changing uid undid bubblewrap's --die-with-parent. */
	prctl(PR_SET_PDEATHSIG, SIGKILL);
}

static void on_orphaned(int fd, uint32_t events, void *context)
{
	(void)fd, (void)events, (void)context;
	_exit(0);
}

int enter_container(uint64_t disk_bytes, uint64_t memory_bytes, uid_t first_id, unsigned layers)
{
	int listener = listen_on_link();

	mount_layers(disk_bytes, first_id, layers);
	switch_root(memory_bytes);
	if (first_id)
		give_up_host_root(first_id);
	/* The parent's death signal is missed if it dies early. Its end of the console pipe is not. */
	loop_watch(STDOUT_FILENO, EPOLLERR, on_orphaned, NULL);
	return listener;
}
