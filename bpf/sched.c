/* The scheduler's tracepoints. */

/* A preempted task's state has a bit above these, and none of them. */
#define STATE_MASK 0xff
#define STATE_UNINTERRUPTIBLE 2

INLINE struct vmm *vmm_at(u32 row)
{
	u32 key = row & ~IS_VMM;

	if (!(row & IS_VMM))
		return 0;
	return vmms.lookup(&key);
}

INLINE void switch_out(u32 row, u64 state, u32 cpu, u64 now)
{
	u32 sched = !(state & STATE_MASK) ? QUEUED : state & STATE_UNINTERRUPTIBLE ? BLOCKED : ASLEEP;
	struct vmm *vmm = vmm_at(row);

	if (vmm) {
		set_vmm(vmm, sched, now);
		return;
	}
	struct vcpu *vcpu = vcpu_at(row);

	if (!vcpu)
		return;
	set_vcpu(vcpu, sched, vcpu->phase, now);
	if (sched == QUEUED)
		begin_wait(vcpu, cpu, now);
}

INLINE void switch_in(u32 row, u32 cpu, u64 now)
{
	struct vmm *vmm = vmm_at(row);

	if (vmm) {
		vmm->cpu = cpu;
		set_vmm(vmm, ON_CPU, now);
		return;
	}
	struct vcpu *vcpu = vcpu_at(row);

	if (!vcpu)
		return;
	if (vcpu->sched == QUEUED) {
		u64 waited = gap(now, vcpu->since, ~0ULL);

		end_wait(vcpu, waited, now);
		record_latency(row, cpu, 0, waited);
	}
	vcpu->cpu = cpu + 1;
	/* The way back from a halt into the guest is work. */
	set_vcpu(vcpu, ON_CPU, vcpu->phase == IN_HALT ? IN_EXIT : vcpu->phase, now);
}

TRACEPOINT_PROBE(sched, sched_switch)
{
	u32 number = bpf_get_smp_processor_id(), next = args->next_pid;
	u32 next_row = row_of(next);
	struct cpu *cpu = cpus.lookup(&number);
	u64 now = bpf_ktime_get_ns();

	if (!cpu)
		return 0;
	hand_over(cpu, holder_by_id(next, next_row), now);
	switch_out(row_of(args->prev_pid), args->prev_state, number, now);
	switch_in(next_row, number, now);
	return 0;
}

/* A thread can be woken before it has left its CPU, and then it never waits. */
TRACEPOINT_PROBE(sched, sched_wakeup)
{
	u32 row = row_of(args->pid);
	struct vmm *vmm = vmm_at(row);

	if (vmm) {
		if (!((vmm->clocks[ON_CPU] | vmm->clocks[QUEUED]) & 1))
			set_vmm(vmm, QUEUED, bpf_ktime_get_ns());
		return 0;
	}
	struct vcpu *vcpu = vcpu_at(row);

	if (!vcpu || vcpu->sched < BLOCKED)
		return 0;
	u64 now = bpf_ktime_get_ns();

	set_vcpu(vcpu, QUEUED, vcpu->phase, now);
	begin_wait(vcpu, args->target_cpu, now);
	return 0;
}
