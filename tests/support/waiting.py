import time


def wait_for(condition, what="the condition", timeout=120.0, step=0.05):
    """Returns the condition's first true value. The time-out only keeps a broken test from hanging."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(step)
    return value


def wait_for_full_pool(client, template="python"):
    def full():
        info = client.template(template)
        return info.state == "ready" and info.pooled == info.pool_target

    wait_for(full, "a full pool", step=0.2)
