/* Preloaded into the test host's QEMU. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define RETURN 0xc3

/* Forwarded ports listen with a backlog of 1: a burst of clients would wait a second or more for their
 * SYNs to be sent again, and that would show in every p99. */
int listen(int fd, int backlog)
{
	(void)backlog;
	return syscall(SYS_listen, fd, SOMAXCONN);
}

/* Whenever any CPU restores its FPU, QEMU clears a bit in a flag word of CPU 0, with no lock. That word
 * also holds CPU 0's SVM state, so now and then an update is lost, and a guest or the host itself dies.
 * The bit serves only MS-DOS's way with FPU errors, so the function is made to return at once. */
__attribute__((constructor)) static void stop_ignne_race(void)
{
	unsigned char *code = dlsym(RTLD_DEFAULT, "cpu_clear_ignne");
	size_t size = sysconf(_SC_PAGESIZE);
	void *page = (void *)((uintptr_t)code & ~(size - 1));

	if (code && mprotect(page, size, PROT_READ | PROT_WRITE | PROT_EXEC) == 0) {
		*code = RETURN;
		mprotect(page, size, PROT_READ | PROT_EXEC);
	}
}
