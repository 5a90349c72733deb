/* Latency histograms, for each vCPU and each CPU. Each has one writer at a time. */

#define COLUMNS_TRIED 8

/* With branches: Linux 6.1's verifier cannot bound an index that is computed without them. */
INLINE u64 bucket_of(u64 ns)
{
	u64 us = ns / 1000;
	u64 bucket = 0;

#pragma unroll
	for (int shift = 16; shift; shift /= 2) {
		if (us >> shift) {
			us >>= shift;
			bucket += shift;
		}
	}
	return bucket;
}

INLINE void count(struct histogram *histogram, u64 bucket, u64 ns)
{
	histogram->counts[bucket < BUCKETS ? bucket : BUCKETS - 1]++;
	histogram->total_ns += ns;
}

INLINE struct histogram *column_of(struct latency *latency, u32 reason)
{
	/* The sum spreads both vendors' common reasons. The mask is a bound that the verifier can see. */
	u64 first = (reason + (reason >> 4) + (reason >> 10)) & 15;
	struct histogram *column = &latency->exits[first];

#pragma unroll
	for (int i = 0; i <= COLUMNS_TRIED; i++, column++) {
		if (!column->reason)
			column->reason = reason;
		if (column->reason == reason)
			return column;
	}
	return &latency->other;
}

/* Reason 0 is a wait in the run queue. */
INLINE void record_latency(u32 row, u32 cpu, u32 reason, u64 ns)
{
	u64 bucket = bucket_of(ns);
	struct latency *latency = vcpu_latency.lookup(&row);

	if (latency)
		count(reason ? column_of(latency, reason) : &latency->queue, bucket, ns);
	latency = cpu_latency.lookup(&cpu);
	if (latency)
		count(reason ? column_of(latency, reason) : &latency->queue, bucket, ns);
}
