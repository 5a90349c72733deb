#include "drives.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "etc.h"
#include "fatal.h"
#include "fs.h"
#include "overlay.h"
#include "root.h"
#include "user.h"

#define MOST_FOLDERS 256
/* About what a first program reads from its layers. Once freed, these pages are the next to be used, and the host
 * has mapped them already. */
#define FIRST_PAGES (4 << 20)
#define POLL_NS 500000
#define MOST_POLLS 60000
/* The scratch disk dies with the sandbox, so nothing is done to survive a crash. */
#define SCRATCH_OPTIONS "noinit_itable,nobarrier,noauto_da_alloc"
#define OVERLAY_OPTIONS "redirect_dir=on,volatile"

/* In a container there are no drives, and a microVM takes one image. */
static bool blank;
static struct verdict outcome = {MOUNT_FAILED, ENODEV};

void drives_init(void)
{
	must_mount("/dev/vda", "/scratch", "ext4", MS_NOATIME, SCRATCH_OPTIONS);
	mkdir("/lower", 0755);
	mkdir("/sandbox", 0755);
	blank = true;
}

/* The kernel learns in its own time that a drive has another file. A placeholder has no layer's size. */
static bool await_size(const char *drive, uint64_t wanted)
{
	int fd = open(drive, O_RDONLY | O_CLOEXEC), polls = 0;
	uint64_t size = 0;

	if (fd < 0)
		return false;
	while (ioctl(fd, BLKGETSIZE64, &size) == 0 && size != wanted && ++polls < MOST_POLLS)
		nanosleep(&(struct timespec){0, POLL_NS}, NULL);
	/* The last close drops what was cached of the placeholder. */
	close(fd);
	errno = ETIMEDOUT;
	return size == wanted;
}

static bool mount_layer(unsigned index, uint64_t size)
{
	char drive[16], target[24];

	snprintf(drive, sizeof drive, "/dev/vd%c", 'b' + index);
	snprintf(target, sizeof target, "/lower/%u", index);
	mkdir(target, 0755);
	return (!size || await_size(drive, size)) && mount(drive, target, "erofs", MS_RDONLY, NULL) == 0;
}

static bool move_into_root(const char *path)
{
	char target[24];

	snprintf(target, sizeof target, "/sandbox%s", path);
	/* The image may have a file or a link there. */
	if (mkdir(target, 0755) < 0 && unlink(target) == 0)
		mkdir(target, 0755);
	return mount(path, target, NULL, MS_MOVE, NULL) == 0;
}

static bool mount_root(const uint64_t *sizes, unsigned layers)
{
	for (unsigned i = 0; i < layers; i++)
		if (!mount_layer(i, sizes[i]))
			return false;
	if (mount("overlay", "/sandbox", "overlay", 0, root_options(layers, OVERLAY_OPTIONS)) < 0)
		return false;
	overlay_keep("/scratch/upper", "/sandbox");
	return move_into_root("/dev") && move_into_root("/proc") && move_into_root("/sys") && chdir("/sandbox") == 0 &&
	       mount(".", "/", NULL, MS_MOVE, NULL) == 0 && chroot(".") == 0;
}

void handle_mount(struct request *r)
{
	uint32_t layers = take_u32(r), count = take_u32(r);
	uint64_t sizes[MOST_LAYERS];
	char *folders[MOST_FOLDERS];

	r->malformed |= layers > MOST_LAYERS || count > MOST_FOLDERS;
	for (uint32_t i = 0; i < layers && !r->malformed; i++)
		sizes[i] = take_u64(r);
	for (uint32_t i = 0; i < count && !r->malformed; i++)
		folders[i] = take_string(r);
	if (refuse_malformed(r))
		return;
	if (blank) {
		blank = false;
		outcome = mount_root(sizes, layers) ? (struct verdict){0} : (struct verdict){MOUNT_FAILED, errno};
		if (!outcome.refusal) {
			root_complete(folders, count);
			/* Every command looks up its user, so a snapshot should have those files cached. */
			user_find("", &(struct user){0});
		}
	} else if (!r->repeated) {
		outcome = (struct verdict){MOUNT_FAILED, EBUSY};
	}
	reply_verdict(r->serial, outcome);
}

void drives_rehearse(void)
{
	char own[] = "/scratch/rehearsal-XXXXXX";

	if (unshare(CLONE_NEWNS) < 0 || !mkdtemp(own) || mount(own, "/scratch", NULL, MS_BIND, NULL) < 0 ||
	    !mount_layer(0, 0) || mount("overlay", "/sandbox", "overlay", 0, root_options(1, OVERLAY_OPTIONS)) < 0 ||
	    chdir("/sandbox") < 0 || chroot(".") < 0)
		fatal("cannot mount a placeholder");
	root_complete(NULL, 0);
	etc_set_hostname("rehearsal");
	/* A huge page would go back whole, and be the last to be split. */
	prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
	mmap(NULL, FIRST_PAGES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
}
