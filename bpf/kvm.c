/* The tracepoints that fire in a vCPU's own thread: KVM's, and one of the page cache. */

#define ISA_VMX 1
#define VMX_HLT 12
#define VMX_EPT_VIOLATION 48
#define SVM_HLT 0x78
#define SVM_IDLE_HLT 0xa6
#define SVM_NPF 0x400
/* AMD reports device access as a nested fault on a reserved bit. It gets a code of our own. */
#define SVM_NPF_RESERVED_BIT 8
#define SVM_MMIO 0x8400
/* A page whose arrival is never reported must not turn all later sleep into waiting. */
#define FAULT_PATIENCE_NS 2000000000ULL

INLINE struct vcpu *vcpu_at(u32 row)
{
	if (!row)
		return 0;
	/* A VMM's row is out of range. */
	return vcpus.lookup(&row);
}

TRACEPOINT_PROBE(kvm, kvm_exit)
{
	struct vcpu *vcpu = vcpu_at(row_of(bpf_get_current_pid_tgid()));
	u32 code = args->exit_reason & 0xffff, isa = args->isa, phase = IN_EXIT;

	if (!vcpu)
		return 0;
	if (isa == ISA_VMX)
		phase = code == VMX_HLT ? IN_HALT : code == VMX_EPT_VIOLATION ? IN_FAULT : IN_EXIT;
	else if (code == SVM_HLT || code == SVM_IDLE_HLT)
		phase = IN_HALT;
	else if (code == SVM_NPF && (args->info1 & SVM_NPF_RESERVED_BIT))
		code = SVM_MMIO;
	else if (code == SVM_NPF)
		phase = IN_FAULT;
	u64 now = bpf_ktime_get_ns();

	if (vcpu->sched == ON_CPU && vcpu->part == GUEST && phase != IN_HALT)
		set_working(vcpu, GUEST, phase == IN_FAULT ? FAULT_CPU : EXIT, phase, now);
	else
		set_vcpu(vcpu, ON_CPU, phase, now);
	vcpu->reason = isa << 16 | code;
	vcpu->exit_ns = 0;
	return 0;
}

TRACEPOINT_PROBE(kvm, kvm_entry)
{
	u32 row = row_of(bpf_get_current_pid_tgid());
	struct vcpu *vcpu = vcpu_at(row);

	if (!vcpu)
		return 0;
	u64 now = bpf_ktime_get_ns(), part = vcpu->part;

	if (vcpu->sched == ON_CPU && part == FAULT_CPU)
		set_working(vcpu, FAULT_CPU, GUEST, IN_GUEST, now);
	else if (vcpu->sched == ON_CPU && part == EXIT)
		set_working(vcpu, EXIT, GUEST, IN_GUEST, now);
	else
		set_vcpu(vcpu, ON_CPU, IN_GUEST, now);
	if (vcpu->reason)
		record_latency(row, vcpu->cpu - 1, vcpu->reason, vcpu->exit_ns);
	vcpu->reason = 0;
	return 0;
}

/* Reading pages in takes CPU time too, and from a fast disk or a hole, little else. */
TRACEPOINT_PROBE(filemap, mm_filemap_add_to_page_cache)
{
	struct vcpu *vcpu = vcpu_at(row_of(bpf_get_current_pid_tgid()));

	if (vcpu && vcpu->phase == IN_FAULT)
		set_vcpu(vcpu, ON_CPU, IN_MAJOR_FAULT, bpf_ktime_get_ns());
	return 0;
}

/* KVM reads an evicted page in the background, and the guest halts meanwhile as if it were idle. */
TRACEPOINT_PROBE(kvm, kvm_async_pf_not_present)
{
	struct vcpu *vcpu = vcpu_at(row_of(bpf_get_current_pid_tgid()));

	if (!vcpu)
		return 0;
	vcpu->faults = vcpu->since < vcpu->faults_until ? vcpu->faults + 1 : 1;
	vcpu->faults_until = vcpu->since + FAULT_PATIENCE_NS;
	return 0;
}

TRACEPOINT_PROBE(kvm, kvm_async_pf_ready)
{
	struct vcpu *vcpu = vcpu_at(row_of(bpf_get_current_pid_tgid()));

	if (!vcpu || !vcpu->faults)
		return 0;
	set_vcpu(vcpu, ON_CPU, IN_MAJOR_FAULT, bpf_ktime_get_ns());
	if (!--vcpu->faults)
		vcpu->faults_until = 0;
	return 0;
}
