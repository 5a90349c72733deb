from hypothesis import given
from hypothesis import strategies as st

from sandboxd.engine.commands.deadline import Deadline, Verdict


@given(st.floats(0.05, 100), st.floats(0.1, 300), st.floats(0, 1))
def test_a_command_gets_its_whole_time_out_unless_the_host_takes_more_than_the_cap(timeout, cap, share_taken):
    deadline, elapsed = Deadline.of(timeout, cap), 0.0
    while not isinstance(step := deadline.judge(elapsed, elapsed * share_taken), Verdict):
        elapsed += step
    own, taken = elapsed * (1 - share_taken), elapsed * share_taken
    assert elapsed < deadline.backstop
    if step is Verdict.TIMED_OUT:
        assert timeout - 1e-9 <= own <= timeout + 0.011
    else:
        assert own < timeout and max(cap, timeout) < taken <= max(cap, timeout) + 0.011
