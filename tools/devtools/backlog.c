/* Preloaded into QEMU, whose forwarded ports listen with a backlog of 1: a burst of clients would
 * otherwise wait a second or more for their SYNs to be sent again, and that would show in every p99. */
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int listen(int fd, int backlog)
{
	(void)backlog;
	return syscall(SYS_listen, fd, SOMAXCONN);
}
