import threading
from concurrent.futures import ThreadPoolExecutor

from samebits.base.once import once


def test_threads_that_call_together_share_one_run():
    runs, has_second_run = [], threading.Event()

    @once
    def register():
        runs.append(object())
        if len(runs) > 1:
            has_second_run.set()
        has_second_run.wait(0.2)
        return runs[-1]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: register(), range(4)))
    assert results == runs * 4
