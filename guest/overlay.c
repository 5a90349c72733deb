#include "overlay.h"

#include <fcntl.h>
#include <stdint.h>
#include <unistd.h>

#include "fatal.h"

/* musl has no kernel headers. */
#define NR_OPEN_TREE 428
#define NR_MOUNT_SETATTR 442
#define OPEN_TREE_CLONE 1
#define MOUNT_ATTR_RDONLY 1

/* sandboxd/backends/bubblewrap/markers.py looks for the writable folder at this descriptor. */
#define FIRST_HANDLE 60

static int upper_handle = -1, merged_handle = -1;

/* A mount of its own, attached to nothing: ".." leads nowhere, and no other mount shows in it. */
static int read_only_clone(const char *path)
{
	const uint64_t attributes[4] = {MOUNT_ATTR_RDONLY};
	int tree = syscall(NR_OPEN_TREE, AT_FDCWD, path, OPEN_TREE_CLONE), handle;

	if (tree < 0 || syscall(NR_MOUNT_SETATTR, tree, "", AT_EMPTY_PATH, attributes, sizeof attributes) < 0 ||
	    (handle = fcntl(tree, F_DUPFD_CLOEXEC, FIRST_HANDLE)) < 0)
		fatal("cannot keep a handle on %s", path);
	close(tree);
	return handle;
}

void overlay_keep(const char *upper, const char *merged)
{
	upper_handle = read_only_clone(upper);
	merged_handle = read_only_clone(merged);
}

void overlay_lend(void)
{
	close(LENT_UPPER);
	close(LENT_MERGED);
	dup2(upper_handle, LENT_UPPER);
	dup2(merged_handle, LENT_MERGED);
}
