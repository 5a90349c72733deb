/* The state machines: a vCPU is in one part at a time, and a VMM runs one clock at most. */

/*
 * A clock is one word, so that another CPU never reads half of a change. Stopped, it is even and
 * holds its total. Running, it is odd and holds its total less the time of its start.
 */
INLINE u64 read_clock(u64 clock, u64 now)
{
	return clock & 1 ? clock + (now & ~1ULL) - 1 : clock;
}

INLINE u64 limited_so_far(struct vmm *vmm, u64 now)
{
	return vmm->limited - gap(vmm->limited_until, now, ~0ULL);
}

INLINE void set_vmm(struct vmm *vmm, u32 sched, u64 now)
{
#pragma unroll
	for (u32 i = 0; i < VMM_CLOCKS; i++) {
		u64 total = read_clock(vmm->clocks[i], now);

		vmm->clocks[i] = i == sched ? total - (now & ~1ULL) + 1 : total;
	}
}

INLINE u64 part_of(u32 sched, u32 phase)
{
	if (sched == QUEUED)
		return QUEUE;
	/* Halt polling is idleness too, though it holds a CPU. */
	if (sched == ASLEEP || phase == IN_HALT)
		return HALTED;
	if (phase >= IN_FAULT)
		return sched == BLOCKED || phase == IN_MAJOR_FAULT ? FAULT_DISK : FAULT_CPU;
	return phase == IN_GUEST ? GUEST : EXIT;
}

/* A halt is a wait for pages while any are on their way, then for the VMM while it is busy or limited, else idleness. */
INLINE void split_halt(struct vcpu *vcpu, struct vmm *vmm, u64 left, u64 now)
{
	u64 share = gap(vcpu->faults_until, vcpu->since, left);

	vcpu->spent[FAULT_DISK] += share;
	left -= share;
#pragma unroll
	for (int i = 0; i < VMM_CLOCKS; i++) {
		share = gap(read_clock(vmm->clocks[i], now), vcpu->vmm_seen[i], left);
		vcpu->spent[VMM_CPU + i] += share;
		left -= share;
	}
	share = gap(limited_so_far(vmm, now), vcpu->limited_seen, left);
	vcpu->spent[LIMITED] += share;
	vcpu->spent[HALTED] += left - share;
}

/*
 * As set_vcpu, between two parts in which the vCPU holds its CPU and its VMM plays no role.
 * Nearly every exit and entry is such a change.
 */
INLINE void set_working(struct vcpu *vcpu, u64 was, u64 part, u32 phase, u64 now)
{
	u64 elapsed = gap(now, vcpu->since, ~0ULL), turn = vcpu->tail + 1;

	vcpu->tail = turn;
	IN_ORDER();
	vcpu->spent[was] += elapsed;
	vcpu->since = now;
	vcpu->part = part;
	IN_ORDER();
	vcpu->head = turn;
	vcpu->exit_ns += elapsed;
	vcpu->phase = phase;
}

/* Charges the time since the last change to the part that the vCPU was in. */
INLINE void set_vcpu(struct vcpu *vcpu, u32 sched, u32 phase, u64 now)
{
	u32 key = vcpu->vmm;
	struct vmm *vmm = vmms.lookup(&key);
	u64 elapsed = gap(now, vcpu->since, ~0ULL);
	u64 part = vcpu->part;

	if (!vmm)
		return;
	vcpu->tail++;
	IN_ORDER();
	if (part < HALTED)
		vcpu->spent[part] += elapsed;
	else
		split_halt(vcpu, vmm, elapsed, now);
	if (part >= EXIT && part <= FAULT_DISK)
		vcpu->exit_ns += elapsed;

	part = part_of(sched, phase);
	if (part == HALTED || part == QUEUE) {
#pragma unroll
		for (int i = 0; i < VMM_CLOCKS; i++)
			vcpu->vmm_seen[i] = read_clock(vmm->clocks[i], now);
		vcpu->limited_seen = limited_so_far(vmm, now);
	}
	vcpu->since = now;
	vcpu->part = part;
	vcpu->sched = sched;
	vcpu->phase = phase;
	IN_ORDER();
	vcpu->head = vcpu->tail;
}
