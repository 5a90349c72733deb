/* Prints what a process can learn of its surroundings, as lines of NAME, a tab and a value. */
#include <arpa/inet.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <mntent.h>
#include <mqueue.h>
#include <net/if.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/personality.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <termios.h>
#include <time.h>
#include <unistd.h>

#define WORDS(...) (const char *[]){__VA_ARGS__, NULL}
#define EACH(word, ...) for (const char **each = WORDS(__VA_ARGS__), *word; (word = *each); each++)
#define GIB (1L << 30)

static char hostname[256];

/* On one line, and with the host's name left out, which is never the same twice. */
static void print_text(const char *text)
{
	for (size_t size = strlen(hostname); *text; text++) {
		if (!strncmp(text, hostname, size)) {
			fputs("HOSTNAME", stdout);
			text += size - 1;
		} else {
			putchar(*text == '\n' ? '|' : *text == '\t' ? ' ' : *text);
		}
	}
	putchar('\n');
}

static const char *contents(const char *path)
{
	static char text[8192];
	int fd = open(path, O_RDONLY);
	ssize_t size = fd < 0 ? -1 : read(fd, text, sizeof text - 1);

	if (size < 0)
		return strerror(errno);
	close(fd);
	text[size] = 0;
	return text;
}

static void can(const char *what, int worked)
{
	printf("can.%s\t%s\n", what, worked ? "yes" : strerror(errno));
}

static void probe_process(void)
{
	static const char *const limits[] = {"cpu",    "fsize",   "data", "stack", "core",       "rss",      "nproc", "nofile",
					     "memlock", "as",     "locks", "sigpending", "msgqueue", "nice",  "rtprio", "rttime"};
	char cwd[4096];
	struct rlimit limit;
	struct termios modes;
	struct stat status;

	EACH(field, "Umask", "Uid", "Gid", "Groups", "SigBlk", "SigIgn", "CapInh", "CapEff", "CapBnd", "CapAmb",
	     "NoNewPrivs", "Seccomp") {
		char key[32];

		sprintf(key, "\n%s:\t", field);
		char *value = strstr(contents("/proc/self/status"), key) + strlen(key);

		*strchr(value, '\n') = 0;
		printf("process.%s\t", field);
		print_text(value);
	}
	EACH(file, "cgroup", "oom_score_adj") {
		printf("process.%s\t", file);
		sprintf(cwd, "/proc/self/%s", file);
		print_text(contents(cwd));
	}
	printf("process.cwd\t%s\n", getcwd(cwd, sizeof cwd));
	printf("process.leader\t%d %d\n", getsid(0) == getpid(), getpgrp() == getpid());
	printf("process.scheduling\t%d %x\n", getpriority(PRIO_PROCESS, 0), personality(0xffffffff));
	for (int fd = 0; fd < 64; fd++)
		if (fstat(fd, &status) == 0)
			printf("process.fd%d\ttype %o, flags %o\n", fd, status.st_mode >> 12,
			       fcntl(fd, F_GETFL) & (O_ACCMODE | O_NONBLOCK));
	if (tcgetattr(1, &modes) == 0) {
		printf("terminal.input\t%o\n", modes.c_iflag);
		printf("terminal.modes\t%o %o %o\n", modes.c_oflag, modes.c_cflag, modes.c_lflag);
		printf("terminal.device\t%.9s, owner %d, foreground %d\n", ttyname(1),
		       fstat(1, &status) ?: (int)status.st_uid, tcgetpgrp(1) == getpgrp());
	}
	for (int i = 0; i < 16 && getrlimit(i, &limit) == 0; i++)
		printf("limit.%s\t%lld %lld\n", limits[i], limit.rlim_cur, limit.rlim_max);
	for (char **variable = environ; *variable; variable++) {
		char *value = strchr(*variable, '=');

		printf("env.%.*s\t", (int)(value - *variable), *variable);
		print_text(value + 1);
	}
}

static int is_unusual_device(const char *path)
{
	if (strncmp(path, "/dev/", 5))
		return 0;
	EACH(name, "core", "fd", "full", "mqueue", "null", "ptmx", "pts", "random", "shm", "stale", "stderr", "stdin",
	     "stdout", "tty", "urandom", "zero")
		if (!strcmp(path + 5, name))
			return 0;
	return 1;
}

static void probe_file(const char *path, const struct stat *s)
{
	char names[1024], value[4096];
	ssize_t size = llistxattr(path, names, sizeof names);

	printf("%s.%s\t%o %d:%d", is_unusual_device(path) ? "device" : "file", path, s->st_mode, s->st_uid, s->st_gid);
	if (S_ISCHR(s->st_mode) || S_ISBLK(s->st_mode))
		printf(", device %d:%d", major(s->st_rdev), minor(s->st_rdev));
	if (S_ISLNK(s->st_mode))
		printf(", to %.*s", (int)readlink(path, value, sizeof value), value);
	/* Only these have times and sizes that the image chose. */
	if (!strncmp(path, "/odd/", 5)) {
		if (labs(s->st_mtime - time(NULL)) > 86400)
			printf(", at %ld.%09ld", s->st_mtime, s->st_mtim.tv_nsec);
		if (!S_ISDIR(s->st_mode))
			printf(", %ld bytes, %ld links", s->st_size, s->st_nlink);
	}
	for (char *name = names; name < names + size; name += strlen(name) + 1) {
		printf(", %s=", name);
		for (ssize_t i = 0, length = lgetxattr(path, name, value, sizeof value); i < length; i++)
			printf("%02hhx", value[i]);
	}
	putchar('\n');
}

static void probe_folder(const char *path)
{
	char child[4096];
	struct stat status;

	EACH(changing, "/proc", "/sys", "/scratch", "/dev/pts")
		if (!strcmp(path, changing))
			return;
	DIR *folder = opendir(*path ? path : "/");

	for (struct dirent *entry; folder && (entry = readdir(folder));) {
		sprintf(child, "%s/%s", path, entry->d_name);
		if (!strcmp(entry->d_name, "..") || (*path && !strcmp(entry->d_name, ".")) || lstat(child, &status) < 0)
			continue;
		probe_file(child, &status);
		if (S_ISDIR(status.st_mode) && strcmp(entry->d_name, "."))
			probe_folder(child);
	}
	if (folder)
		closedir(folder);
}

static void probe_files(void)
{
	struct statvfs space;
	FILE *mounts = setmntent("/proc/mounts", "r");

	probe_folder("");
	EACH(path, "/etc/hostname", "/etc/hosts", "/etc/resolv.conf") {
		printf("text.%s\t", path);
		print_text(contents(path));
	}
	for (struct mntent *m; (m = getmntent(mounts));) {
		printf("mount.%s\t%s", m->mnt_dir, m->mnt_type);
		for (char *option; (option = strsep(&m->mnt_opts, ","));)
			EACH(flag, "ro", "nosuid", "nodev", "noexec", "noatime")
				if (!strcmp(option, flag))
					printf(" %s", flag);
		putchar('\n');
	}
	if (statvfs("/dev/shm", &space) == 0)
		printf("size./dev/shm\t%ld\n", space.f_blocks * space.f_frsize);
}

static void probe_kernel(void)
{
	char path[128];
	struct ifaddrs *addresses;

	EACH(name, "fs/file-max", "fs/nr_open", "fs/pipe-max-size", "fs/aio-max-nr", "fs/inotify/max_user_instances",
	     "fs/inotify/max_user_watches", "fs/mqueue/msg_max", "fs/protected_hardlinks", "fs/protected_symlinks",
	     "kernel/domainname", "kernel/msgmax", "kernel/ngroups_max", "kernel/pid_max", "kernel/pty/max",
	     "kernel/randomize_va_space", "kernel/sem", "kernel/shmmax", "kernel/threads-max",
	     "kernel/yama/ptrace_scope", "net/core/somaxconn", "net/ipv4/ip_local_port_range",
	     "net/ipv4/ip_unprivileged_port_start", "net/ipv4/ping_group_range", "net/ipv4/tcp_syncookies",
	     "net/ipv6/bindv6only", "net/ipv6/conf/lo/disable_ipv6", "net/unix/max_dgram_qlen", "vm/max_map_count",
	     "vm/mmap_min_addr", "vm/overcommit_memory") {
		sprintf(path, "/proc/sys/%s", name);
		printf("sysctl.%s\t", name);
		print_text(contents(path));
	}
	printf("text./sys/fs/cgroup/memory.max\t");
	print_text(contents("/sys/fs/cgroup/memory.max"));
	for (getifaddrs(&addresses); addresses; addresses = addresses->ifa_next)
		printf("interface.%s.%d\t%d\n", addresses->ifa_name,
		       addresses->ifa_addr ? addresses->ifa_addr->sa_family : 0, addresses->ifa_flags & IFF_UP);
	EACH(name, "localhost", "ip6-localhost", "ip6-loopback")
		printf("hosts.%s\t%d\n", name, strstr(contents("/etc/hosts"), name) != NULL);
}

static int can_map(size_t size, int flags)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0);

	return memory != MAP_FAILED && munmap(memory, size) == 0;
}

static void *wait_for_ever(void *nothing)
{
	pause();
	return nothing;
}

static int can_start_threads(int count, size_t stack)
{
	pthread_attr_t attributes;
	pthread_t thread;

	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, stack);
	while (count && !(errno = pthread_create(&thread, &attributes, wait_for_ever, NULL)))
		count--;
	return !count;
}

static int can_bind(int port)
{
	struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};

	return bind(socket(AF_INET, SOCK_STREAM, 0), (struct sockaddr *)&address, sizeof address) == 0;
}

static int can_trace_a_child(void)
{
	int status;

	if (!fork())
		_exit(ptrace(PTRACE_TRACEME, 0, 0, 0) < 0 ? errno : 0);
	return wait(&status) > 0 && !(errno = WEXITSTATUS(status));
}

static int reading_sets_the_access_time(void)
{
	struct stat status;

	utimensat(AT_FDCWD, "file", (struct timespec[]){{1, 0}, {1, 0}}, 0);
	contents("file");
	errno = 0;
	return stat("file", &status) == 0 && status.st_atime > 1;
}

static int times_are_kept(struct timespec time)
{
	struct stat status;

	errno = 0;
	return utimensat(AT_FDCWD, "file", (struct timespec[]){time, time}, 0) == 0 && stat("file", &status) == 0 &&
	       !memcmp(&status.st_mtim, &time, sizeof time);
}

static void probe_abilities(void)
{
	char folder[] = "/scratch/XXXXXX";
	int segment = shmget(IPC_PRIVATE, 1 << 20, 0600), file;

	can("write-in-cwd", access(".", W_OK) == 0);
	EACH(path, "/dev/stdout", "/dev/null", "/dev/full", "/dev/urandom", "/dev/ptmx", "/dev/tty", "/etc/hosts") {
		printf("opens.%s\t", path);
		print_text(open(path, O_WRONLY | O_NOCTTY) < 0 ? strerror(errno) : "yes");
	}
	can("map-1GiB", can_map(GIB, MAP_PRIVATE));
	can("map-1GiB-shared", can_map(GIB, MAP_SHARED));
	can("map-16TiB", can_map(16384 * GIB, MAP_PRIVATE));
	can("reserve-16TiB", can_map(16384 * GIB, MAP_PRIVATE | MAP_NORESERVE));
	can("lock-1MiB", can_map(1 << 20, MAP_PRIVATE | MAP_LOCKED));
	can("bind-port-80", can_bind(80));
	can("ping", socket(AF_INET, SOCK_DGRAM, IPPROTO_ICMP) >= 0);
	can("raw-socket", socket(AF_INET, SOCK_RAW, IPPROTO_ICMP) >= 0);
	can("packet-socket", socket(AF_PACKET, SOCK_RAW, 0) >= 0);
	can("ipv6-socket", socket(AF_INET6, SOCK_STREAM, 0) >= 0);
	can("system-v-memory", segment >= 0 && shmctl(segment, IPC_RMID, NULL) == 0);
	can("semaphore", sem_open("/probe", O_CREAT, 0600, 1) != SEM_FAILED && sem_unlink("/probe") == 0);
	can("message-queue", mq_open("/probe", O_CREAT | O_RDWR, 0600, NULL) >= 0 && mq_unlink("/probe") == 0);
	can("inotify", inotify_add_watch(inotify_init(), "/scratch", IN_CREATE) >= 0);
	can("trace-a-child", can_trace_a_child());
	can("create", mkdtemp(folder) && chdir(folder) == 0 && (file = creat("file", 0666)) >= 0 && write(file, "x", 1) == 1);
	can("access-time", reading_sets_the_access_time());
	can("time-in-2100", times_are_kept((struct timespec){4102444800, 123456789}));
	can("time-in-1960", times_are_kept((struct timespec){-315619200, 0}));
	can("xattr", setxattr("file", "user.probe", "x", 1, 0) == 0);
	can("chown", chown("file", 1234, 1234) == 0);
	can("chown-to-100000", chown("file", 100000, 100000) == 0);
	can("make-a-device", mknod("null", S_IFCHR | 0666, makedev(1, 3)) == 0 && open("null", O_WRONLY) >= 0);
	can("unnamed-file", open(".", O_TMPFILE | O_WRONLY, 0600) >= 0);
	can("sparse-100GiB", (file = creat("sparse", 0600)) >= 0 && ftruncate(file, 100 * GIB) == 0);
	can("fallocate", fallocate(creat("allocated", 0600), 0, 0, 1 << 16) == 0);
	can("thread-stack-256MiB", can_start_threads(1, GIB / 4));
}

int main(int argc, char **argv)
{
	const char *mode = argc > 1 ? argv[1] : "";

	gethostname(hostname, sizeof hostname);
	if (!strcmp(mode, "wait")) {
		pause();
	} else if (!strcmp(mode, "threads")) {
		can("start-1000-threads", can_start_threads(1000, 8 << 20));
	} else {
		probe_process();
		probe_files();
		probe_kernel();
		probe_abilities();
	}
	return 0;
}
