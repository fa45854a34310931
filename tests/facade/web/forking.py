import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from fiamme import SyncBus

bus = SyncBus()
waiting = ThreadPoolExecutor().submit(bus.request, "refund")
while not bus.waits():
    time.sleep(0.05)
if os.fork() == 0:
    print(bus.request("echo", "child")[0])
    sys.exit()
assert os.wait()[1] == 0
bus.signal("approval", 1, True)
print(waiting.result(), bus.request("echo", "parent")[0])
