"""Names for the exit reasons that the probes count. A key is KVM's `isa` above a 16-bit code."""

_INTEL = {
    0: "exception_nmi", 1: "external_interrupt", 2: "triple_fault", 3: "init_signal", 4: "sipi_signal",
    7: "interrupt_window", 8: "nmi_window", 9: "task_switch", 10: "cpuid", 12: "hlt", 13: "invd",
    14: "invlpg", 15: "rdpmc", 16: "rdtsc", 18: "vmcall", 28: "cr_access", 29: "dr_access",
    30: "io_instruction", 31: "msr_read", 32: "msr_write", 33: "invalid_state", 34: "msr_load_fail",
    36: "mwait_instruction", 37: "monitor_trap_flag", 39: "monitor_instruction", 40: "pause_instruction",
    41: "mce_during_vmentry", 43: "tpr_below_threshold", 44: "apic_access", 45: "eoi_induced",
    46: "gdtr_idtr", 47: "ldtr_tr", 48: "ept_violation", 49: "ept_misconfig", 51: "rdtscp",
    52: "preemption_timer", 54: "wbinvd", 55: "xsetbv", 56: "apic_write", 57: "rdrand", 58: "invpcid",
    60: "encls", 61: "rdseed", 62: "pml_full", 63: "xsaves", 64: "xrstors", 67: "umwait", 68: "tpause",
    74: "bus_lock", 75: "notify",
}  # fmt: skip
_AMD = {
    0x00: "read_cr0", 0x03: "read_cr3", 0x04: "read_cr4", 0x08: "read_cr8", 0x10: "write_cr0",
    0x13: "write_cr3", 0x14: "write_cr4", 0x18: "write_cr8",
    **{0x20 + n: f"read_dr{n}" for n in range(8)},
    **{0x30 + n: f"write_dr{n}" for n in range(8)},
    **{0x40 + n: f"exception_{n}" for n in range(32)},
    0x60: "intr", 0x61: "nmi", 0x62: "smi", 0x63: "init", 0x64: "vintr", 0x65: "cr0_sel_write",
    0x6E: "rdtsc", 0x6F: "rdpmc", 0x72: "cpuid", 0x74: "iret", 0x76: "invd", 0x77: "pause", 0x78: "hlt",
    0x79: "invlpg", 0x7B: "ioio", 0x7C: "msr", 0x7D: "task_switch", 0x7F: "shutdown", 0x81: "vmmcall",
    0x87: "rdtscp", 0x89: "wbinvd", 0x8A: "monitor", 0x8B: "mwait", 0x8D: "xsetbv", 0xA2: "invpcid",
    0xA5: "bus_lock", 0xA6: "idle_hlt", 0x400: "npf", 0x401: "avic_incomplete_ipi",
    0x402: "avic_unaccelerated_access",
    # This code is not the CPU's own: see bpf/kvm.c.
    0x8400: "mmio",
}  # fmt: skip
_VENDORS = {1: ("vmx", _INTEL), 2: ("svm", _AMD)}
#: The time of these exits is `page_fault`, not `kvm_exit`.
FAULTS = frozenset({"ept_violation", "npf"})


def exit_name(key: int) -> str:
    isa, code = divmod(key, 1 << 16)
    vendor, names = _VENDORS.get(isa, (f"isa{isa}", {}))
    return names.get(code) or f"{vendor}_{code:#x}"
