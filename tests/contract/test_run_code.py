"""`/run_code`, judged by verl's own client."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.fronts import verl_client, verl_scores

# Fits the python template. verl's default needs a larger one, which takes the emulator too long to build.
MEMORY = 16
PROGRAMS = [
    ("print(2 * int(input()))", 10, (1.0, ["success"])),
    ("print(3 * int(input()))", 10, (0.0, ["wrong_answer"])),
    ("while True: pass", 3, (0.0, ["timeout"])),
    ("import os; print(42, flush=True); os.abort()", 10, (0.0, ["runtime_error"])),
    ("import time; held = b'x' * (24 << 20); time.sleep(5); print(42)", 10, (0.0, ["runtime_error"])),
]


def test_verl_scores_right_wrong_slow_crashing_and_greedy_programs(daemon, client):
    def score(program):
        return verl_scores(daemon, program[0], {"21": "42"}, memory=MEMORY, timeout=program[1])

    verl_client()
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(score, PROGRAMS)) == [expected for *_, expected in PROGRAMS]
    assert client.list() == []


def test_a_memory_limit_raises_the_stack_limit_with_it(daemon, client):
    code = "import resource; print(resource.getrlimit(resource.RLIMIT_STACK)[0] >> 20)"
    assert verl_scores(daemon, code, {"": str(MEMORY)}, memory=MEMORY) == (1.0, ["success"])
