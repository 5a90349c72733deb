/* Who held the CPU while a vCPU waited: each CPU keeps a total for each holder, read at both ends of a wait. */

/* A CPU's suspect must give way soon after it stops running. */
#define CPU_LEAD_NS 10000000

/* Boyer and Moore's majority vote, weighted. Returns whether `pid` has just taken the lead. */
INLINE int vote(struct suspect *suspect, u64 pid, u64 weight)
{
	if (suspect->pid == pid) {
		suspect->lead += weight;
		return 0;
	}
	if (suspect->lead >= weight) {
		suspect->lead -= weight;
		return 0;
	}
	suspect->lead = weight - suspect->lead;
	suspect->pid = pid;
	return 1;
}

/* What a thread's id alone tells. */
INLINE u64 holder_by_id(u32 thread, u32 row)
{
	u32 key = row & ~IS_VMM;

	if (!row)
		return !thread ? NOBODY : thread == DAEMON_PID ? DAEMON : PROCESS;
	if (!(row & IS_VMM)) {
		struct vcpu *vcpu = vcpus.lookup(&key);

		key = vcpu ? vcpu->vmm : 0;
	}
	struct vmm *vmm = vmms.lookup(&key);

	return vmm && vmm->holder == SANDBOX ? SANDBOX : REFILL;
}

/* Ends the turn of the current task, whose process and cgroup can be asked for only now. */
INLINE void hand_over(struct cpu *cpu, u64 next_holder, u64 now)
{
	u64 ran = cpu->since ? gap(now, cpu->since, ~0ULL) : 0;
	u64 holder = cpu->holder;

	if (holder == PROCESS) {
		u64 pid = bpf_get_current_pid_tgid() >> 32;

		if (pid == DAEMON_PID)
			holder = DAEMON;
		else if (slots.check_current_task(0) == 1)
			holder = REFILL;
		else if (vote(&cpu->suspect, pid, ran))
			bpf_get_current_comm(cpu->suspect.name, sizeof(cpu->suspect.name));
		if (cpu->suspect.lead > CPU_LEAD_NS)
			cpu->suspect.lead = CPU_LEAD_NS;
	}
	if (holder < OWN_VMM)
		cpu->held[holder] += ran;
	cpu->holder = next_holder;
	cpu->since = now;
}

INLINE u64 held_so_far(struct cpu *cpu, u64 holder, u64 now)
{
	return cpu->held[holder] + (cpu->holder == holder && cpu->since ? now - cpu->since : 0);
}

INLINE void begin_wait(struct vcpu *vcpu, u32 number, u64 now)
{
	struct cpu *cpu = cpus.lookup(&number);

	if (!cpu)
		return;
	vcpu->cpu = number + 1;
#pragma unroll
	for (int i = 0; i < OWN_VMM; i++)
		vcpu->held_seen[i] = held_so_far(cpu, i, now);
}

/* A vCPU that was moved meanwhile blames the CPU where it began to wait. */
INLINE void end_wait(struct vcpu *vcpu, u64 waited, u64 now)
{
	u32 number = vcpu->cpu - 1, key = vcpu->vmm;
	struct cpu *cpu = cpus.lookup(&number);
	struct vmm *vmm = vmms.lookup(&key);

	if (!cpu || !vmm)
		return;
#pragma unroll
	for (int i = 0; i < OWN_VMM; i++) {
		u64 share = gap(held_so_far(cpu, i, now), vcpu->held_seen[i], waited);

		if (i == SANDBOX && vmm->cpu == number) {
			u64 own = gap(read_clock(vmm->clocks[ON_CPU], now), vcpu->vmm_seen[ON_CPU], share);

			vcpu->held[OWN_VMM] += own;
			share -= own;
		}
		if (i == PROCESS && vote(&vcpu->suspect, cpu->suspect.pid, share)) {
			vcpu->suspect.name[0] = cpu->suspect.name[0];
			vcpu->suspect.name[1] = cpu->suspect.name[1];
		}
		vcpu->held[i] += share;
	}
}
