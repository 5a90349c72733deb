/* Enough of BCC's dialect to build the probes as a library, so that a test can feed them events. */
#include <stdint.h>
#include <string.h>

typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int64_t s64;

struct pt_regs;

struct event {
	u64 now, cpu, thread, pid, in_slots;
	u64 exit_reason, isa, info1, prev_pid, prev_state, next_pid, target_cpu;
	char name[16];
} current;

#define bpf_ktime_get_ns() current.now
#define bpf_get_smp_processor_id() current.cpu
#define bpf_get_current_pid_tgid() (current.pid << 32 | current.thread)
#define bpf_get_current_comm(to, size) memcpy(to, current.name, size)
#define bpf_probe_read_user(to, size, from) (memcpy(to, from, size), 0)
#define TRACEPOINT_PROBE(group, name) int name(__attribute__((unused)) struct event *args)

#define BPF_F_TABLE(kind, Key, Value, name, entries, flags) \
	Value *name##_memory; \
	const u64 name##_value_size = sizeof(Value), name##_entries = entries; \
	static Value *name##_lookup(Key *key) { return *key < entries ? name##_memory + *key : 0; } \
	static const struct { Value *(*lookup)(Key *); } name = { name##_lookup }

#define BPF_CGROUP_ARRAY(name, entries) \
	static int name##_check(int index) { return !index && current.in_slots; } \
	static const struct { int (*check_current_task)(int); } name = { name##_check }
