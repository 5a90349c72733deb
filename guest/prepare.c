#include "prepare.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <time.h>
#include <unistd.h>

#include "blame.h"
#include "etc.h"
#include "fatal.h"
#include "fs.h"

#define RNDADDENTROPY 0x40085203
#define RNDRESEEDCRNG 0x5207
#define BOOT_ID "/proc/sys/kernel/random/boot_id"
#define BOOT_ID_COVER "/dev/shm/boot_id"

struct entropy {
	int bits, size;
	uint64_t words[4];
};

static int random_device = -1, boot_id = -1;

/* The kernel's boot id cannot be changed, so a file that can is mounted over it. */
static void cover_boot_id(void)
{
	char id[64];
	int real = open(BOOT_ID, O_RDONLY | O_CLOEXEC);
	ssize_t size = read(real, id, sizeof id);

	close(real);
	boot_id = open(BOOT_ID_COVER, O_WRONLY | O_CREAT | O_CLOEXEC, 0444);
	if (size < 0 || !write_all(boot_id, id, size) || mount(BOOT_ID_COVER, BOOT_ID, NULL, MS_BIND, NULL) < 0)
		fatal("cannot cover " BOOT_ID);
	unlink(BOOT_ID_COVER);
}

void prepare_init(bool own_kernel)
{
	if (own_kernel && (random_device = open("/dev/urandom", O_WRONLY | O_CLOEXEC)) < 0)
		fatal("cannot open /dev/urandom");
	cover_boot_id();
}

void prepare_for_snapshot(void)
{
	/* In a container this would flush the host's disks. */
	if (random_device >= 0)
		sync();
}

static bool refresh_kernel(const struct entropy *entropy, uint64_t time_ns)
{
	struct timespec now = {time_ns / 1000000000, time_ns % 1000000000};

	return random_device < 0 ||
	       (clock_settime(CLOCK_REALTIME, &now) == 0 && ioctl(random_device, RNDADDENTROPY, entropy) == 0 &&
		ioctl(random_device, RNDRESEEDCRNG) == 0);
}

void handle_prepare(struct request *r)
{
	struct entropy entropy = {8 * sizeof entropy.words, sizeof entropy.words, {0}};
	uint64_t time_ns = take_u64(r);
	struct verdict verdict = {0};

	for (int i = 0; i < 4; i++)
		entropy.words[i] = take_u64(r);
	const char *id = take_string(r), *hostname = take_string(r), *workdir = take_string(r);

	if (refuse_malformed(r))
		return;
	if (!refresh_kernel(&entropy, time_ns) || sethostname(hostname, strlen(hostname)) < 0)
		verdict = (struct verdict){PREPARE_FAILED, errno};
	else if (*workdir && !make_shared_directory(workdir, 0777))
		verdict = (struct verdict){BAD_CWD, errno};
	pwrite(boot_id, id, strlen(id), 0);
	etc_set_hostname(hostname);
	/* A copy of a sandbox is given no workdir, and answers for all that its original did. */
	if (*workdir)
		blame_begin(workdir);
	reply_verdict(r->serial, verdict);
}
