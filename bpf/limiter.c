/* Firecracker's rate limiters. One that runs out arms a one-shot timer, and serves nothing until that fires. */

#ifdef __KERNEL__
#include <uapi/linux/ptrace.h>
#endif

#define NS_PER_SECOND 1000000000ULL

/* As struct itimerspec. */
struct timer_setting {
	u64 interval_seconds, interval_ns, seconds, ns;
};

/* A kprobe, since a system call's tracepoint would slow every other system call of the host. */
int syscall__timerfd_settime(struct pt_regs *ctx, int fd, int flags, const void *address)
{
	struct vmm *vmm = vmm_at(row_of(bpf_get_current_pid_tgid()));
	struct timer_setting timer = {0};

	(void)ctx, (void)fd, (void)flags;
	if (!vmm || bpf_probe_read_user(&timer, sizeof(timer), address))
		return 0;
	/* Firecracker's other timers, such as that of its metrics, repeat. */
	if (timer.interval_seconds || timer.interval_ns)
		return 0;
	u64 now = bpf_ktime_get_ns(), until = now + timer.seconds * NS_PER_SECOND + timer.ns;

	/* Each device has a limiter of its own, and their stalls may overlap. */
	if (until > vmm->limited_until) {
		vmm->limited += until - (vmm->limited_until > now ? vmm->limited_until : now);
		vmm->limited_until = until;
	}
	return 0;
}
