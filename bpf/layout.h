/*
 * The maps. The daemon maps them into its memory: sandboxd/trace/counters.py mirrors these structs.
 * Each row is whole cache lines, and a mappable array starts on a page, so no two CPUs write to one line.
 */

#define INLINE static inline __attribute__((always_inline))
#define IN_ORDER() __asm__ __volatile__("" ::: "memory")

/* Where a vCPU's time goes. Every nanosecond lands in one of these. */
enum part { GUEST, QUEUE, EXIT, FAULT_CPU, FAULT_DISK, VMM_CPU, VMM_QUEUE, VMM_DISK, LIMITED, HALTED, PARTS };
/* What the scheduler does with a thread. The first three are in the order of the VMM_ parts. */
enum sched { ON_CPU, QUEUED, BLOCKED, ASLEEP };
/* What KVM does with a vCPU. A major fault is one whose page was not in the page cache. */
enum phase { IN_HALT, IN_GUEST, IN_EXIT, IN_FAULT, IN_MAJOR_FAULT };
/* Who holds a CPU. OWN_VMM exists only from a waiter's side. */
enum holder { NOBODY, SANDBOX, REFILL, DAEMON, PROCESS, OWN_VMM, HOLDERS };

#define VMM_CLOCKS 3
#define BUCKETS 22
#define REASONS 24
#define IS_VMM 0x8000
/* PID_MAX_LIMIT */
#define THREAD_IDS (1 << 22)
#define IDS_PER_PAGE 2048

/* The host process that is ahead in a vote weighted by time. */
struct suspect {
	u64 lead;
	u64 pid;
	u64 name[2];
};

struct vcpu {
	/* A reader who finds `head` equal to `tail` has seen no half-made change between them. */
	u64 head;
	u64 since;
	u64 part;
	u64 faults_until;
	u64 vmm_seen[VMM_CLOCKS];
	u64 limited_seen;
	u64 spent[PARTS];
	u64 held[HOLDERS];
	u64 tail;
	struct suspect suspect;
	u32 vmm;
	u32 sched;
	u32 phase;
	u32 faults;
	u32 reason;
	/* Where it runs or waits, plus one. 0 is not known yet. */
	u32 cpu;
	u64 exit_ns;
	u64 held_seen[OWN_VMM];
	u64 padding[2];
};

/* A VMM's event loop, which does all of its device work. */
struct vmm {
	u64 clocks[VMM_CLOCKS];
	/* How long a rate limiter will have held it in all, by `limited_until`. */
	u64 limited;
	u64 limited_until;
	/* SANDBOX once it is leased, REFILL before and after. */
	u32 holder;
	u32 cpu;
	u64 padding[2];
};

struct cpu {
	u64 since;
	u64 holder;
	u64 held[OWN_VMM];
	struct suspect suspect;
	u64 padding[5];
};

/* Bucket N counts from 2^N microseconds, and the first from 0. */
struct histogram {
	u64 reason;
	u64 total_ns;
	u64 counts[BUCKETS];
};

/* Exit reasons take columns as they first appear. `other` is for those that find none free. */
struct latency {
	struct histogram queue;
	struct histogram other;
	struct histogram exits[REASONS];
};

/* By thread id: 0, a row of `vcpus`, or IS_VMM and a row of `vmms`. The daemon fills it. */
struct id_page {
	u16 rows[IDS_PER_PAGE];
};

/* BPF_F_MMAPABLE, which older headers lack. */
#define MAPPABLE (1U << 10)

BPF_F_TABLE("array", u32, struct id_page, ids, THREAD_IDS / IDS_PER_PAGE, MAPPABLE);
BPF_F_TABLE("array", u32, struct vcpu, vcpus, ROWS, MAPPABLE);
BPF_F_TABLE("array", u32, struct vmm, vmms, ROWS, MAPPABLE);
BPF_F_TABLE("array", u32, struct latency, vcpu_latency, ROWS, MAPPABLE);
BPF_F_TABLE("array", u32, struct latency, cpu_latency, CPUS, MAPPABLE);
BPF_F_TABLE("array", u32, struct cpu, cpus, CPUS, MAPPABLE);
/* The cgroup above all slots. */
BPF_CGROUP_ARRAY(slots, 1);

INLINE u32 row_of(u32 thread)
{
	u32 key = thread / IDS_PER_PAGE;
	struct id_page *page = ids.lookup(&key);

	return page ? page->rows[thread % IDS_PER_PAGE] : 0;
}

/* `later - earlier`, kept from 0 to `most`: CPUs read each other's figures without a lock. */
INLINE u64 gap(u64 later, u64 earlier, u64 most)
{
	u64 difference = later - earlier;

	if ((s64)difference < 0)
		return 0;
	return difference < most ? difference : most;
}
